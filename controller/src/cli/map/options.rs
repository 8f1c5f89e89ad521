//! The mapping options, in today's spellings and in Open MPI's older ones.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use lockstep_model::{BindTo, Level, MapBy, MapPolicy, MapRules, TrafficSource};

use crate::launch::MappingRequest;

#[derive(clap::Args)]
#[command(next_help_heading = "Mapping")]
pub struct MappingOptions {
    /// slot, node, socket, numa, board, balance or ppr:COUNT:PART, then :PE=CORES [default: slot]
    #[arg(long, value_name = "POLICY")]
    map_by: Option<MapBy>,
    /// Confine each rank to a core, numa, socket or board, or to none
    #[arg(long, value_name = "PART")]
    bind_to: Option<BindTo>,
    /// Allow more ranks than slots, and than cores
    #[arg(long)]
    oversubscribe: bool,
    /// Put ranks that talked in this earlier run close together
    #[arg(long, value_name = "REPORT")]
    traffic: Option<PathBuf>,
    /// Which of the report's jobs, if it has several
    #[arg(long, value_name = "ID", requires = "traffic")]
    traffic_job: Option<u64>,
    #[command(flatten)]
    older: OlderFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Mapping, in Open MPI's older words")]
struct OlderFlags {
    /// --map-by slot
    #[arg(long, alias = "bycore")]
    byslot: bool,
    /// --map-by node
    #[arg(long)]
    bynode: bool,
    /// --map-by socket
    #[arg(long)]
    bysocket: bool,
    /// --map-by board
    #[arg(long)]
    byboard: bool,
    /// --map-by balance
    #[arg(long)]
    loadbalance: bool,
    /// --map-by ppr:1:node
    #[arg(long, conflicts_with = "npernode")]
    pernode: bool,
    /// --map-by ppr:K:node
    #[arg(long, value_name = "K")]
    npernode: Option<NonZeroU32>,
    /// --map-by ppr:K:socket
    #[arg(long, value_name = "K")]
    npersocket: Option<NonZeroU32>,
    /// --map-by ppr:K:board
    #[arg(long, value_name = "K")]
    nperboard: Option<NonZeroU32>,
    /// The modifier :PE=CORES
    #[arg(long, value_name = "CORES", alias = "cpus-per-rank")]
    cpus_per_proc: Option<NonZeroU32>,
    /// Leave this machine out
    #[arg(long)]
    nolocal: bool,
    /// Refuse more ranks than slots, as by default
    #[arg(long)]
    nooversubscribe: bool,
    /// --bind-to core
    #[arg(long)]
    bind_to_core: bool,
    /// --bind-to socket
    #[arg(long)]
    bind_to_socket: bool,
    /// --bind-to board
    #[arg(long)]
    bind_to_board: bool,
    /// --bind-to none
    #[arg(long)]
    bind_to_none: bool,
}

impl MappingOptions {
    /// What the options add up to. Fails if they contradict each other.
    pub fn request(&self) -> Result<MappingRequest> {
        let source =
            |report: &PathBuf| TrafficSource { report: report.into(), job: self.traffic_job };
        Ok(MappingRequest { rules: self.rules()?, traffic: self.traffic.as_ref().map(source) })
    }

    fn rules(&self) -> Result<MapRules> {
        let older = &self.older;
        let mut map_by = self.map_by.unwrap_or_default();
        map_by.policy = self.policy()?;
        let widths = [map_by.cores_per_rank, older.cpus_per_proc];
        map_by.cores_per_rank = agreed("numbers of cores for a rank", widths)?;
        map_by.no_local |= older.nolocal;
        map_by.oversubscribe |= self.oversubscribe;
        ensure!(
            !(map_by.oversubscribe && older.nooversubscribe),
            "the options both allow and forbid oversubscription"
        );
        let bindings = [
            self.bind_to,
            older.bind_to_core.then_some(BindTo::Each(Level::Core)),
            older.bind_to_socket.then_some(BindTo::Each(Level::Socket)),
            older.bind_to_board.then_some(BindTo::Each(Level::Board)),
            older.bind_to_none.then_some(BindTo::None),
        ];
        Ok(MapRules { map_by, bind_to: agreed("bindings", bindings)? })
    }

    fn policy(&self) -> Result<MapPolicy> {
        let older = &self.older;
        let policies = [
            self.map_by.map(|map_by| map_by.policy),
            older.byslot.then_some(MapPolicy::Slot),
            older.bynode.then_some(MapPolicy::Node { per_node: None }),
            older.bysocket.then_some(MapPolicy::Across(Level::Socket)),
            older.byboard.then_some(MapPolicy::Across(Level::Board)),
            older.loadbalance.then_some(MapPolicy::Balance),
        ];
        let per_node = older.npernode.or(older.pernode.then_some(NonZeroU32::MIN));
        let counts = [
            per_node.map(|ranks| MapPolicy::Per(ranks, Level::Node)),
            older.npersocket.map(|ranks| MapPolicy::Per(ranks, Level::Socket)),
            older.nperboard.map(|ranks| MapPolicy::Per(ranks, Level::Board)),
        ];
        Ok(match (agreed("mappings", policies)?, agreed("mappings", counts)?) {
            (Some(MapPolicy::Node { per_node: None }), Some(MapPolicy::Per(_, Level::Node))) => {
                MapPolicy::Node { per_node }
            }
            (Some(MapPolicy::Slot), Some(count)) => count,
            (policy, count) => agreed("mappings", [policy, count])?.unwrap_or_default(),
        })
    }
}

/// The value on which all the given options agree. `what` names such values in the error.
fn agreed<T: PartialEq + std::fmt::Display, const N: usize>(
    what: &str,
    values: [Option<T>; N],
) -> Result<Option<T>> {
    let mut given = values.into_iter().flatten();
    let Some(first) = given.next() else { return Ok(None) };
    match given.find(|other| *other != first) {
        Some(other) => bail!("the options ask for two {what}, {first} and {other}"),
        None => Ok(Some(first)),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use anyhow::Context;
    use clap::Parser;
    use lockstep_model::{JobMapping, Needs};

    use super::*;
    use crate::launch::prepare;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        mapping: MappingOptions,
        #[arg(last = true)]
        command: Vec<OsString>,
    }

    /// Prepares a job for a cluster of three nodes with two sockets of four cores.
    fn prepared(ranks: Option<u32>, line: &str) -> Result<(Needs, JobMapping)> {
        let node = |name| {
            serde_json::from_value(serde_json::json!({
                "name": name, "state": "up", "drained": false, "cores": 8, "sockets": 2,
                "numa_nodes": 2, "busy_cores": 0, "memory_bytes": 0, "allocated_bytes": 0,
                "jobs": [], "version": "",
            }))
        };
        let nodes = || Ok(["a", "b", "c"].map(node).into_iter().collect::<Result<_, _>>()?);
        let Line { mapping, command } = Line::parse_from(["x"].into_iter().chain(line.split(' ')));
        let mut needs = Needs { ranks, ..Needs::default() };
        let launch = prepare(None, mapping.request()?, &command, &mut needs, nodes)?;
        Ok((needs, launch.and_then(|launch| launch.mapping).context("no mapping")?))
    }

    fn mapped(first_program_ranks: u32, map_by: &str, bind_to: &str) -> JobMapping {
        let rules =
            MapRules { map_by: map_by.parse().unwrap(), bind_to: Some(bind_to.parse().unwrap()) };
        JobMapping { first_program_ranks, slots: None, rules, traffic: None }
    }

    #[test]
    fn counts_for_nodes_sockets_and_ranks_become_needs() {
        let (needs, mapping) = prepared(Some(5), "--npernode 2 --cpus-per-proc 3 -- a").unwrap();
        assert_eq!((needs.ranks_per_node, needs.cores_per_rank), (Some(2), Some(3)));
        assert_eq!(mapping, mapped(5, "slot:PE=3", "core"));
        let (needs, mapping) = prepared(Some(5), "--npersocket 2 -- a : -n 2 b").unwrap();
        assert_eq!((needs.ranks, needs.ranks_per_node, needs.exclusive), (Some(7), Some(4), true));
        assert_eq!(mapping, mapped(5, "ppr:2:socket", "socket"));
    }

    #[test]
    fn only_a_job_that_cannot_fit_is_oversubscribed() {
        let (needs, mapping) = prepared(Some(24), "--oversubscribe -- a").unwrap();
        assert_eq!((needs.ranks, mapping), (Some(24), mapped(24, "slot", "core")));
        let (needs, mapping) = prepared(Some(25), "--oversubscribe -- a").unwrap();
        assert_eq!(needs, Needs { nodes: Some(3), exclusive: true, ..Needs::default() });
        assert_eq!(mapping, mapped(25, "slot:OVERSUBSCRIBE", "none"));
    }

    #[test]
    fn what_cannot_be_launched_is_refused_at_once() {
        assert!(prepared(None, "--bynode -- a").is_err());
        for line in ["-- a : b", "-- a : -n 1", "-- a : -n 1 -H c b"] {
            assert!(prepared(Some(1), line).is_err(), "{line}");
        }
    }
}

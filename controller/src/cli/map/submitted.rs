//! What mapping options mean for a submitted job: what to ask of the cluster now, and what to
//! leave for the launch, when the job's nodes and cores are known.

use std::ffi::OsString;
use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use lockstep_model::{Needs, NodeInfo, NodeState};
use lockstep_place::map::{BindTo, Level, MapPolicy, MapRules};

use super::MappingOptions;
use crate::launch::programs;

impl MappingOptions {
    /// Whether they ask for nothing but the usual.
    pub fn are_absent(&self) -> bool {
        self.traffic.is_none() && self.rules().is_ok_and(|rules| rules == MapRules::default())
    }

    /// Changes `needs` so that the mapping will fit, and returns the options for `launch`.
    /// They are `None` for a command that has no ranks, and empty if it needs no mapping.
    pub fn prepare(
        &self,
        needs: &mut Needs,
        command: &[OsString],
        nodes: impl FnOnce() -> Result<Vec<NodeInfo>>,
    ) -> Result<Option<Vec<OsString>>> {
        let mut rules = self.rules()?;
        if self.are_absent() && (needs.ranks.is_none() || !command.iter().any(|word| word == ":")) {
            return Ok(needs.ranks.map(|_| Vec::new()));
        }
        let later = later_ranks(command)?;
        let measured = self.traffic()?;
        measured.iter().flat_map(|it| &it.warnings).for_each(crate::terminal::say);
        let measured = measured.map(|measured| measured.traffic.ranks());

        let nodes = usable(nodes()?, needs, rules.map_by.no_local)?;
        reserve(&mut rules, needs, &nodes)?;
        let ranks = match needs.ranks {
            Some(first) => first.saturating_add(later),
            None if later > 0 => bail!("each of the job's programs needs its own -n"),
            None => (measured.or(needs.nodes.and(needs.ranks_per_node).map(|_| needs.tasks())))
                .context("the mapping options need -n")?,
        };
        if let Some(measured) = measured.filter(|&measured| measured != ranks) {
            bail!("the traffic was measured on {measured} ranks, but the job has {ranks}");
        }
        needs.ranks = Some(ranks);
        needs.check().map_err(anyhow::Error::msg)?;

        let mut words = vec![format!("--ranks={}", ranks - later)];
        rules.map_by.oversubscribe &= !nodes.is_empty() && !fits(needs, &nodes);
        if rules.map_by.oversubscribe {
            words.extend(needs.ranks_per_node.map(|slots| format!("--slots={slots}")));
            *needs = whole_nodes(needs, nodes.len());
        }
        words.push(format!("--map-by={}", rules.map_by));
        // As in any other job, a rank has cores of its own if there are enough.
        let usual = if rules.map_by.oversubscribe { None } else { Some(Level::Core) };
        let binding = rules.binding().or(usual).map_or(BindTo::None, BindTo::Each);
        words.push(format!("--bind-to={}", rules.bind_to.unwrap_or(binding)));
        words.extend(self.traffic_job.map(|id| format!("--traffic-job={id}")));

        let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        if let Some(report) = &self.traffic {
            words.extend(["--traffic".into(), std::path::absolute(report)?.into()]);
        }
        Ok(Some(words))
    }
}

/// The ranks of all programs but the first.
fn later_ranks(command: &[OsString]) -> Result<u32> {
    let mut sum = 0_u32;
    for (place, segment) in programs::split(command)?.iter().enumerate() {
        let number = place + 1;
        ensure!(!segment.command.is_empty(), "program {number} has no command");
        ensure!(
            segment.host.is_none() && segment.hostfile.is_none(),
            "program {number} names hosts, but the controller chooses them"
        );
        let ranks = segment.ranks.filter(|&ranks| ranks > 0).or((place == 0).then_some(0));
        sum = sum.saturating_add(ranks.context(format!("program {number} needs its own -n"))?);
    }
    Ok(sum)
}

/// The nodes that the job could get, to which it is held if this one is to be left out.
fn usable(mut nodes: Vec<NodeInfo>, needs: &mut Needs, no_local: bool) -> Result<Vec<NodeInfo>> {
    nodes.retain(|node| needs.only_nodes.is_empty() || needs.only_nodes.contains(&node.name));
    if no_local {
        let here = nix::unistd::gethostname()?.display().to_string();
        nodes.retain(|node| node.name.split('.').next() != here.split('.').next());
        ensure!(!nodes.is_empty(), "no node is left without this one");
        needs.only_nodes = nodes.iter().map(|node| node.name.clone()).collect();
    }
    nodes.retain(|node| node.state == NodeState::Up && !node.drained);
    Ok(nodes)
}

/// Moves to `needs` what the controller must see to, and leaves in `rules` what the launch does.
fn reserve(rules: &mut MapRules, needs: &mut Needs, nodes: &[NodeInfo]) -> Result<()> {
    let map_by = &mut rules.map_by;
    map_by.no_local = false;
    let (per_node, policy) = match map_by.policy {
        MapPolicy::Node { per_node } => {
            (per_node.map(u32::from), MapPolicy::Node { per_node: None })
        }
        MapPolicy::Per(ranks, Level::Node | Level::Board) => (Some(ranks.get()), MapPolicy::Slot),
        MapPolicy::Per(ranks, level) => {
            // Only a whole node is sure to have room in each of its parts.
            needs.exclusive = true;
            let parts = nodes.iter().map(|node| match level {
                Level::Socket => node.sockets,
                Level::Numa => node.numa_nodes,
                _ => node.cores,
            });
            let fewest = parts.min().context("no node is up, so their insides are not known")?;
            (Some(ranks.get().saturating_mul(fewest.max(1))), map_by.policy)
        }
        policy => (None, policy),
    };
    map_by.policy = policy;
    settle("ranks a node", &mut needs.ranks_per_node, per_node)?;
    settle("cores a rank", &mut needs.cores_per_rank, map_by.cores_per_rank.map(u32::from))?;
    map_by.cores_per_rank = needs.cores_per_rank.and_then(NonZeroU32::new);
    Ok(())
}

fn settle(what: &str, need: &mut Option<u32>, by_mapping: Option<u32>) -> Result<()> {
    if let Some((given, mapped)) = need.zip(by_mapping).filter(|(given, mapped)| given != mapped) {
        bail!("the options ask for both {given} and {mapped} {what}");
    }
    *need = need.or(by_mapping);
    Ok(())
}

/// Whether every rank could have cores of its own.
fn fits(needs: &Needs, nodes: &[NodeInfo]) -> bool {
    let most = needs.ranks_per_node.unwrap_or(u32::MAX);
    let mut room: Vec<u32> =
        nodes.iter().map(|node| (node.cores / needs.cores_per_task()).min(most)).collect();
    room.sort_unstable();
    let largest = room.into_iter().rev().take(needs.nodes.map_or(usize::MAX, |it| it as usize));
    largest.map(u64::from).sum::<u64>() >= needs.tasks().into()
}

/// The controller gives each rank a core, so an oversubscribed job asks for nodes and no ranks.
fn whole_nodes(needs: &Needs, all: usize) -> Needs {
    let by_count = needs.ranks_per_node.map(|each| needs.tasks().div_ceil(each));
    let nodes = needs.nodes.or(by_count).or(Some(all as u32));
    let (ranks, ranks_per_node) = (None, None);
    Needs { ranks, nodes, ranks_per_node, exclusive: true, ..needs.clone() }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        mapping: MappingOptions,
        #[arg(last = true)]
        command: Vec<OsString>,
    }

    /// On three nodes with two sockets of four cores.
    fn prepared(ranks: Option<u32>, line: &str) -> Result<(Needs, String)> {
        let node = |name| {
            serde_json::from_value(serde_json::json!({
                "name": name, "state": "up", "drained": false, "cores": 8, "sockets": 2,
                "busy_cores": 0, "memory_bytes": 0, "allocated_bytes": 0, "jobs": [], "version": "",
            }))
        };
        let nodes = || Ok(["a", "b", "c"].map(node).into_iter().collect::<Result<_, _>>()?);
        let Line { mapping, command } = Line::parse_from(["x"].into_iter().chain(line.split(' ')));
        let mut needs = Needs { ranks, ..Needs::default() };
        let words = mapping.prepare(&mut needs, &command, nodes)?.context("no ranks")?;
        Ok((needs, words.join(" ".as_ref()).display().to_string()))
    }

    #[test]
    fn counts_for_nodes_sockets_and_ranks_become_needs() {
        let (needs, words) = prepared(Some(5), "--npernode 2 --cpus-per-proc 3 -- a").unwrap();
        assert_eq!((needs.ranks_per_node, needs.cores_per_rank), (Some(2), Some(3)));
        assert_eq!(words, "--ranks=5 --map-by=slot:PE=3 --bind-to=core");
        let (needs, words) = prepared(Some(5), "--npersocket 2 -- a : -n 2 b").unwrap();
        assert_eq!((needs.ranks, needs.ranks_per_node, needs.exclusive), (Some(7), Some(4), true));
        assert_eq!(words, "--ranks=5 --map-by=ppr:2:socket --bind-to=socket");
    }

    #[test]
    fn only_a_job_that_cannot_fit_is_oversubscribed() {
        let (needs, words) = prepared(Some(24), "--oversubscribe -- a").unwrap();
        assert_eq!((needs.ranks, &*words), (Some(24), "--ranks=24 --map-by=slot --bind-to=core"));
        let (needs, words) = prepared(Some(25), "--oversubscribe -- a").unwrap();
        assert_eq!(needs, Needs { nodes: Some(3), exclusive: true, ..Needs::default() });
        assert_eq!(words, "--ranks=25 --map-by=slot:OVERSUBSCRIBE --bind-to=none");
    }

    #[test]
    fn what_cannot_be_launched_is_refused_at_once() {
        assert!(prepared(None, "--bynode -- a").is_err());
        for line in ["-- a : b", "-- a : -n 1", "-- a : -n 1 -H c b"] {
            assert!(prepared(Some(1), line).is_err(), "{line}");
        }
    }
}

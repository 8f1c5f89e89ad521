//! What mapping options mean for a submitted job: what to ask of the cluster now, and what to
//! leave for the launch, when the job's nodes and cores are known.

use std::ffi::OsString;
use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use lockstep_model::{
    BindTo, JobMapping, Level, MapPolicy, MapRules, Needs, NodeInfo, NodeState, OsText, RankLaunch,
    TrafficSource,
};
use lockstep_sys::host_name;
use lockstep_text::terminal::say;

use super::programs;
use super::traffic::MeasuredTraffic;

/// The mapping options, as the user gave them. The default is no option at all.
#[derive(Default, PartialEq)]
pub struct MappingRequest {
    pub rules: MapRules,
    pub traffic: Option<TrafficSource>,
}

/// Changes `needs` so that the mapping will fit, and returns what the launch must do. `None` means
/// that the job has no ranks. `nodes` lists the cluster's nodes, and is called only for a mapping.
pub fn prepare(
    mpirun: Option<OsText>,
    request: MappingRequest,
    command: &[OsString],
    needs: &mut Needs,
    nodes: impl FnOnce() -> Result<Vec<NodeInfo>>,
) -> Result<Option<RankLaunch>> {
    let has_several_programs = needs.ranks.is_some() && command.iter().any(|word| word == ":");
    if request == MappingRequest::default() && !has_several_programs {
        return Ok(needs.ranks.map(|_| RankLaunch { mpirun, mapping: None }));
    }
    let MappingRequest { mut rules, mut traffic } = request;
    let later = later_ranks(command)?;
    let mut measured_ranks = None;
    if let Some(source) = &mut traffic {
        let measured = MeasuredTraffic::read(source)?;
        for warning in &measured.warnings {
            say(warning);
        }
        measured_ranks = Some(measured.traffic.ranks());
        // The job may run in another directory.
        source.report = std::path::absolute(source.report.path())?.into();
    }

    let nodes = usable(nodes()?, needs, rules.map_by.no_local)?;
    reserve(&mut rules, needs, &nodes)?;
    let ranks = match needs.ranks {
        Some(first) => first.saturating_add(later),
        None if later > 0 => bail!("each of the job's programs needs its own -n"),
        None => (measured_ranks.or(needs.nodes.and(needs.ranks_per_node).map(|_| needs.tasks())))
            .context("the mapping options need -n")?,
    };
    if let Some(measured) = measured_ranks.filter(|&measured| measured != ranks) {
        bail!("the traffic was measured on {measured} ranks, but the job has {ranks}");
    }
    needs.ranks = Some(ranks);
    needs.check().map_err(anyhow::Error::msg)?;

    let mut slots = None;
    rules.map_by.oversubscribe &= !nodes.is_empty() && !fits(needs, &nodes);
    if rules.map_by.oversubscribe {
        slots = needs.ranks_per_node;
        *needs = whole_nodes(needs, nodes.len());
    }
    // As in a job with no mapping, each rank is bound to cores of its own if there are enough.
    let usual = if rules.map_by.oversubscribe { None } else { Some(Level::Core) };
    let binding = rules.binding().or(usual).map_or(BindTo::None, BindTo::Each);
    rules.bind_to.get_or_insert(binding);
    let mapping = JobMapping { first_program_ranks: ranks - later, slots, rules, traffic };
    Ok(Some(RankLaunch { mpirun, mapping: Some(mapping) }))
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

/// The nodes that the job could get now. With `no_local`, this also restricts `needs` to the nodes
/// other than this machine.
fn usable(mut nodes: Vec<NodeInfo>, needs: &mut Needs, no_local: bool) -> Result<Vec<NodeInfo>> {
    nodes.retain(|node| needs.only_nodes.is_empty() || needs.only_nodes.contains(&node.name));
    if no_local {
        let here = host_name();
        nodes.retain(|node| node.name.split('.').next() != here.split('.').next());
        ensure!(!nodes.is_empty(), "no node is left without this one");
        needs.only_nodes = nodes.iter().map(|node| node.name.clone()).collect();
    }
    nodes.retain(|node| node.state == NodeState::Up && !node.drained);
    Ok(nodes)
}

/// Moves the counts of ranks and cores from `rules` to `needs`, so that the controller reserves room
/// for them. What stays in `rules` is done at the launch.
fn reserve(rules: &mut MapRules, needs: &mut Needs, nodes: &[NodeInfo]) -> Result<()> {
    let map_by = &mut rules.map_by;
    map_by.no_local = false;
    let (per_node, policy) = match map_by.policy {
        MapPolicy::Node { per_node } => {
            (per_node.map(u32::from), MapPolicy::Node { per_node: None })
        }
        MapPolicy::Per(ranks, Level::Node | Level::Board) => (Some(ranks.get()), MapPolicy::Slot),
        MapPolicy::Per(ranks, level) => {
            // Only a whole node is sure to have room in each of its sockets or NUMA nodes.
            needs.exclusive = true;
            let parts = nodes.iter().map(|node| match level {
                Level::Socket => node.sockets,
                Level::Numa => node.numa_nodes,
                _ => node.cores,
            });
            let fewest =
                parts.min().context("no node is up, so their sockets and cores are not known")?;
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

/// Fills in a count from the mapping, unless the user's other options give a different one.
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

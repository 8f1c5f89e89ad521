//! The rule for ranks whose traffic would cross the network less if they swapped nodes.

use std::collections::BTreeMap;

use lockstep_model::MapRules;
use lockstep_place::map::{Host, HostLayout, Hosts, MapProgram, MapRequest, TrafficMatrix};
use lockstep_text::figures::percent;

use super::problem::{Advice, Problem};
use crate::analysis::traffic::WorldTraffic;
use crate::report::JobReport;

/// The least share of the traffic between nodes that a mapping must save.
const WORTH_MAPPING: f64 = 0.25;

/// `in_messages` is the share of the job's time that it lost in point-to-point calls.
pub(super) fn apply(job: &JobReport, in_messages: f64) -> Option<Advice> {
    let traffic = (job.summary.hosts > 1).then(|| WorldTraffic::of(job))??;
    let before = traffic.between_hosts().filter(|&it| it > 0.0)?;
    let after = between_hosts_when_mapped(&traffic)?;
    let cut = Some(1.0 - after / before).filter(|&it| it >= WORTH_MAPPING)?;
    let unit = if traffic.by_bytes { "bytes" } else { "messages" };
    let seen = if traffic.accuracy.is_complete() { "" } else { " that were seen" };
    let evidence = format!(
        "About {} of the point-to-point {unit}{seen} went between nodes. With the ranks that talk put together, {} would.",
        percent(before),
        percent(after)
    );
    let remedy = match &job.slurm {
        Some(slurm) => format!(
            "Start the next run with `lockstep srun --traffic {0}` in place of `srun`. If it needs \
             --mpi=pmi2, use `mpirun` with a rank file from `lockstep map --traffic {0}`.",
            slurm.id
        ),
        None => {
            "Map the next run by this one's report, with `lockstep map --traffic FILE`, or under \
                 Slurm with `lockstep srun --traffic FILE`."
                .into()
        }
    };
    Some(Advice::new(Problem::Mapping, in_messages * before * cut, evidence, &remedy))
}

/// The share of the traffic that would go between hosts, each with as many ranks as it had.
fn between_hosts_when_mapped(traffic: &WorldTraffic) -> Option<f64> {
    let ranks =
        u32::try_from(traffic.size).ok().filter(|&it| it as usize == traffic.world.len())?;
    let mut slots = BTreeMap::new();
    for rank in traffic.world {
        *slots.entry(&rank.host).or_insert(0) += 1;
    }
    let layout = HostLayout::default();
    let hosts: Hosts =
        slots.into_iter().map(|(name, slots)| Host::new(name, slots, layout.clone())).collect();
    let flows = traffic.flows.iter().map(|&([from, to], flow)| (from, to, traffic.weight(flow)));
    let (matrix, programs) = (TrafficMatrix::new(ranks, flows).ok()?, [MapProgram::of(ranks)]);
    let request = MapRequest {
        traffic: Some(&matrix),
        ..MapRequest::new(&hosts, &programs, MapRules::default())
    };
    let after = request.map().ok()?.saving()?.after.between_hosts;
    Some(after as f64 / traffic.weight(traffic.total()) as f64)
}

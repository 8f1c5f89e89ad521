//! The whole life of a large job that imports `dlopen`, beside an agent and without one.

use std::time::Instant;

use anyhow::Result;

use super::footprint::{BUSY_MAX_MB, memory, rank_counts};
use crate::bench::agent::BenchAgent;
use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::rig::BenchRig;
use crate::bench::sample::{Measurements, shuffled};
use crate::bench::table::{QuantityRow, percent, verdict};

const LIMIT: f64 = 1.05;

pub fn measure(rig: &BenchRig, mpi: Mpi, ranks: usize) -> Result<Vec<QuantityRow>> {
    let line = rig.job(mpi, RankLayout::Crowd(ranks), "crowd", rig.pick("30", "3"));
    let seconds = || {
        let start = Instant::now();
        rig.native(&line).map(|_| start.elapsed().as_secs_f64())
    };
    let rounds = rig.rounds(5);
    let [mut alone, mut observed, mut reported] = <[Measurements; 3]>::default();
    let (mut peak_mb, mut seen, mut partial) = (0.0_f64, 0.0, 0.0);
    for has_agent in (0..rounds).flat_map(|_| shuffled([false, true])) {
        if !has_agent {
            alone.push(seconds()?);
            continue;
        }
        let agent = BenchAgent::start(rig)?;
        observed.push(seconds()?);
        let metrics = agent.scrape()?;
        let (its_ranks, its_partial) = metrics.ranks_and_partial();
        (seen, partial) = (seen + its_ranks, partial + its_partial);
        if let Some(ratio) = metrics.sum("lockstep_job_overhead_ratio") {
            reported.push(ratio);
        }
        peak_mb = peak_mb.max(agent.megabytes("VmHWM")?);
    }

    let ratio = observed.over(&alone);
    let target = verdict(format!("≤ {LIMIT}"), ratio.median() <= LIMIT);
    let mut quantities = vec![
        ["seconds unobserved".into(), alone.spread(1), String::new()],
        ["time over unobserved".into(), ratio.spread(3), target],
        ["reported overhead".into(), percent(reported.median()), String::new()],
        memory("peak memory", peak_mb, BUSY_MAX_MB),
    ];
    quantities.extend(rank_counts(rounds * ranks, (seen, partial)));
    Ok(quantities)
}

//! The costs that a job pays once, and that the stretches leave out: reading its libraries,
//! attaching, and the calls before the first probes are shed.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::bench::agent::BenchAgent;
use crate::bench::filter::RowFilter;
use crate::bench::interval::Interval;
use crate::bench::mpi::RankLayout;
use crate::bench::rig::BenchRig;
use crate::bench::sample::{Measurements, shuffled};
use crate::bench::table::ResultTable;
use crate::shell::step;

const NAME: &str = "once for each job";
const EXCHANGES: u32 = 20_000;

pub fn measure(rig: &BenchRig, filter: &RowFilter) -> Result<ResultTable> {
    let caption = format!(
        "Once for each job: milliseconds from launch to end of a job of {EXCHANGES} exchanges, beside \
         an agent that has not seen its libraries before."
    );
    let header = ["MPI", "Unobserved", "Added", "Agent's CPU", "Reported, for a rank"];
    let mut table = ResultTable::new(caption, &header);
    for &mpi in rig.mpis.iter().filter(|_| filter.includes(NAME)) {
        step(format!("Overhead: {NAME}, on {mpi}"));
        let line =
            rig.job(mpi, RankLayout::Pair, "phases", &format!("0 1 MPI_Sendrecv:{EXCHANGES}:8"));
        let run_ms = || {
            let start = Instant::now();
            rig.native(&line).map(|_| start.elapsed().as_secs_f64() * 1e3)
        };
        let [mut alone, mut observed, mut cpu, mut reported] = <[Measurements; 4]>::default();
        for has_agent in (0..rig.rounds(20)).flat_map(|_| shuffled([false, true])) {
            if !has_agent {
                alone.push(run_ms()?);
                continue;
            }
            let agent = BenchAgent::start(rig)?;
            let before = agent.cpu_time()?;
            observed.push(run_ms()?);
            cpu.push((agent.cpu_time()? - before).as_secs_f64() * 1e3);
            let metrics = agent.scrape()?;
            let (ranks, _) = metrics.ranks_and_partial();
            ensure!(ranks == 2.0, "the agent saw {ranks} of 2 ranks");
            reported.push(metrics.overhead_and_wall_seconds()?.0 / ranks * 1e3);
        }
        let added =
            Interval::of_differences(observed.pairs(&alone).map(|(with, without)| with - without));
        let cells = [mpi.to_string(), alone.spread(0), format!("{added:.0}")];
        table.row(cells.into_iter().chain([cpu.spread(0), reported.spread(0)]));
    }
    Ok(table)
}

//! Whether a probe's hit gets dearer with the number of ranks that use the library.

use anyhow::{Result, ensure};

use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::rig::BenchRig;
use crate::bench::sample::{Measurements, shuffled};
use crate::bench::table::{QuantityRow, verdict};

const LIMIT: f64 = 1.5;

pub fn measure(rig: &BenchRig, mpi: Mpi, ranks: usize) -> Result<Vec<QuantityRow>> {
    let [mut pair, mut crowd] = <[Measurements; 2]>::default();
    for _ in 0..rig.rounds(3) {
        for (ranks, costs) in shuffled([(2, &mut pair), (ranks, &mut crowd)]) {
            costs.push(probed_call_us(rig, mpi, ranks)?);
        }
    }
    let ratio = crowd.over(&pair);
    let target = verdict(format!("≤ {LIMIT}"), ratio.median() <= LIMIT);
    Ok(vec![
        ["µs a probed call, 2 ranks".into(), pair.spread(2), String::new()],
        [format!("µs a probed call, {ranks} ranks"), crowd.spread(2), String::new()],
        ["their ratio".into(), ratio.spread(2), target],
    ])
}

/// The time of an empty send, which is a hit at its entry and one at its exit, and a few nanoseconds.
pub fn probed_call_us(rig: &BenchRig, mpi: Mpi, ranks: usize) -> Result<f64> {
    let line = rig.job(mpi, RankLayout::Crowd(ranks), "hit", "");
    let run =
        rig.lockstep("run", &["--probe", "ebpf", "--budget", "off", "--", "bash", "-c", &line])?;
    let counted: f64 =
        run.report.job_with(ranks)?.ranks.iter().map(|it| it.count("MPI_Send")).sum();
    let calls = run.printed.number("calls")?;
    ensure!(counted == calls, "the probes counted {counted} of {calls} calls");
    Ok(run.printed.number("call_ns")? / 1e3)
}

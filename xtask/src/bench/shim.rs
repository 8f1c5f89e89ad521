//! What the PMPI library adds to a call.

use anyhow::{Result, ensure};

use super::mpi::RankLayout;
use super::rig::BenchRig;
use super::table::{ResultTable, verdict};
use crate::shell::step;

const FUNCTIONS: [&str; 2] = ["MPI_Send", "MPI_Test"];
const LIMIT_IN_READINGS: f64 = 2.0;

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let mut table = ResultTable::new(
        "The PMPI library: nanoseconds added to an empty call, as medians of interleaved blocks.",
        &["Call", "MPI", "Bare", "Added", "Claimed", "clock_gettime", "Added / clock", "Target"],
    );
    for &mpi in &rig.mpis {
        step(format!("The PMPI library on {mpi}"));
        let run = rig.observed("pmpi", &rig.job(mpi, RankLayout::Crowd(1), "calls", ""))?;
        let rank = &run.report.job_with(1)?.ranks[0];
        let (calls, clock) = (run.printed.number("calls")?, run.printed.number("clock_ns")?);
        let claimed = rank.overhead_s * 1e9 / (calls * FUNCTIONS.len() as f64);
        for function in FUNCTIONS {
            let counted = rank.count(function);
            ensure!(
                counted == calls,
                "the library counted {counted} of {calls} calls of {function}"
            );
            let bare = run.printed.number(&format!("{function}_bare_ns"))?;
            let added = run.printed.number(&format!("{function}_ns"))? - bare;
            let ratio = added / clock;
            let mut row = vec![function.into(), mpi.to_string()];
            row.extend([bare, added, claimed, clock].map(|ns| format!("{ns:.1}")));
            row.push(format!("{ratio:.2}"));
            row.push(verdict(format!("≤ {LIMIT_IN_READINGS}"), ratio <= LIMIT_IN_READINGS));
            table.row(row);
        }
    }
    Ok(table)
}

//! The reported share of time in MPI, against the ranks' own clocks.

use anyhow::Result;

use crate::bench::filter::RowFilter;
use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::rig::BenchRig;
use crate::bench::table::{ResultTable, verdict};
use crate::shell::step;

/// Each case's name and layout, the call that `programs/truth.c` makes, and the microseconds of work
/// between calls.
const CASES: [(&str, RankLayout, &str, f64); 7] = [
    ("20 µs, shared memory", RankLayout::Pair, "exchange", 20.0),
    ("20 µs, TCP", RankLayout::PairOverTcp, "exchange", 20.0),
    ("2 µs, shared memory", RankLayout::Pair, "exchange", 2.0),
    ("2 µs, TCP", RankLayout::PairOverTcp, "exchange", 2.0),
    ("no work, shared memory", RankLayout::Pair, "exchange", 0.0),
    ("no work, TCP", RankLayout::PairOverTcp, "exchange", 0.0),
    ("operator with a large frame", RankLayout::Pair, "operator", 5.0),
];
const PROBES: [&str; 2] = ["ebpf", "sample"];
const LIMIT_POINTS: f64 = 2.0;

pub fn measure(rig: &BenchRig, filter: &RowFilter) -> Result<ResultTable> {
    let seconds = rig.pick(10.0, 0.5);
    let caption = format!(
        "MPI share over {seconds} s: the report against its own clock, for the worse rank."
    );
    let header = ["Case", "Probe", "MPI", "Own share", "Reported", "Error, points", "Target"];
    let mut table = ResultTable::new(caption, &header);
    for (name, layout, call, work_us) in CASES {
        for probe in
            PROBES.into_iter().filter(|it| filter.includes(&format!("share: {name}, {it}")))
        {
            for &mpi in &rig.mpis {
                step(format!("MPI share: {name}, {probe}, on {mpi}"));
                let arguments = format!("{call} {:.0} {seconds}", work_us * rig.rate);
                let (own, reported) = worse_rank(rig, probe, mpi, layout, &arguments)?;
                table.row([
                    name.into(),
                    probe.into(),
                    mpi.to_string(),
                    format!("{own:.1}%"),
                    format!("{reported:.1}%"),
                    format!("{:+.1}", reported - own),
                    verdict(format!("±{LIMIT_POINTS}"), (reported - own).abs() <= LIMIT_POINTS),
                ]);
            }
        }
    }
    Ok(table)
}

/// The own and the reported share, in percent, of the rank for which they differ more.
fn worse_rank(
    rig: &BenchRig,
    probe: &str,
    mpi: Mpi,
    layout: RankLayout,
    arguments: &str,
) -> Result<(f64, f64)> {
    let run = rig.observed(probe, &rig.job(mpi, layout, "truth", arguments))?;
    let mut shares = Vec::new();
    for rank in &run.report.job_with(2)?.ranks {
        let own = run.printed.number(&format!("share_{}", rank.rank))?;
        shares.push((own * 100.0, rank.mpi_s / rank.wall_s * 100.0));
    }
    let error = |(own, reported): (f64, f64)| (reported - own).abs();
    Ok(if error(shares[0]) > error(shares[1]) { shares[0] } else { shares[1] })
}

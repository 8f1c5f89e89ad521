//! The accuracy of estimates: the report of a job whose hot probes were removed, against the job's
//! own measurements.

use anyhow::Result;

use super::mpi::{Mpi, RankLayout};
use super::rig::BenchRig;
use super::table::{ResultTable, verdict};
use crate::shell::step;

const COMPUTE_US: [f64; 3] = [20.0, 2.0, 0.0];
const TRANSPORTS: [(&str, RankLayout); 2] =
    [("shared memory", RankLayout::Pair), ("TCP", RankLayout::PairOverTcp)];
const FUNCTIONS: [&str; 2] = ["MPI_Sendrecv", "MPI_Allreduce"];

const SHARE_LIMIT_POINTS: f64 = 3.0;
const COUNT_LIMIT_PERCENT: f64 = 15.0;

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let seconds = rig.pick(10.0, 0.5);
    let caption = format!(
        "Accuracy over {seconds} s: the report against the ranks' own clocks and counts, for the \
         worse rank."
    );
    let header = ["Compute", "Transport", "MPI", "Own share", "Reported", "Share target"];
    let mut table =
        ResultTable::new(caption, &[&header[..], &FUNCTIONS, &["Count target"]].concat());
    for compute_us in COMPUTE_US {
        for (transport, layout) in TRANSPORTS {
            for &mpi in &rig.mpis {
                step(format!("Accuracy: {compute_us} µs steps over {transport} on {mpi}"));
                let arguments = format!("{:.0} {seconds}", compute_us * rig.rate);
                let row = [format!("{compute_us} µs"), transport.into(), mpi.to_string()];
                table.row(row.into_iter().chain(compare(rig, mpi, layout, &arguments)?));
            }
        }
    }
    Ok(table)
}

fn compare(rig: &BenchRig, mpi: Mpi, layout: RankLayout, arguments: &str) -> Result<Vec<String>> {
    let run = rig.observed("ebpf", &rig.job(mpi, layout, "truth", arguments))?;
    let ranks = &run.report.job_with(2)?.ranks;
    let truth = |name: &str, rank: u32| run.printed.number(&format!("{name}_{rank}"));

    let mut shares = Vec::new();
    for rank in ranks {
        shares.push((truth("share", rank.rank)? * 100.0, rank.mpi_s / rank.wall_s * 100.0));
    }
    let (own, reported) = worst(shares, |(own, reported)| reported - own);
    let mut row = vec![
        format!("{own:.1}%"),
        format!("{reported:.1}%"),
        verdict(format!("±{SHARE_LIMIT_POINTS}"), (reported - own).abs() <= SHARE_LIMIT_POINTS),
    ];

    let mut are_counts_close = true;
    for function in FUNCTIONS {
        let mut errors = Vec::new();
        for rank in ranks {
            let error = (rank.count(function) / truth(function, rank.rank)? - 1.0) * 100.0;
            let claim = match rank.calls.get(function) {
                Some(calls) if calls.exact => " exact",
                Some(calls) if calls.at_least => " at least",
                _ => "",
            };
            errors.push((error, claim));
        }
        let (error, claim) = worst(errors, |(error, _)| error);
        are_counts_close &= error.abs() <= COUNT_LIMIT_PERCENT;
        row.push(format!("{error:+.1}%{claim}"));
    }
    row.push(verdict(format!("±{COUNT_LIMIT_PERCENT}%"), are_counts_close));
    Ok(row)
}

fn worst<T: Copy + Default>(values: Vec<T>, error: impl Fn(T) -> f64) -> T {
    values
        .into_iter()
        .max_by(|&a, &b| error(a).abs().total_cmp(&error(b).abs()))
        .unwrap_or_default()
}

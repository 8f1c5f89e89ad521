//! Reported counts and bytes, against a program's known calls or those that the PMPI library counts.

use anyhow::{Result, ensure};

use super::phases::{PATTERNS, WORK_US};
use super::tally::{ClaimTally, TrueCalls, TrueTotals};
use crate::bench::filter::RowFilter;
use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::outcome::BenchRank;
use crate::bench::rig::BenchRig;
use crate::bench::table::{ResultTable, verdict};
use crate::bench::workload::Workload;
use crate::shell::step;

/// Each application, with its size for about 10 s and for `--quick`.
const APPLICATIONS: [(Workload, u32, u32); 3] = [
    (Workload::Lammps, 12_000, 500),
    (Workload::Gromacs, 10_000, 1_000),
    (Workload::Espresso, 12, 3),
];

const MIN_ENTRIES: usize = 200;
const MIN_PERCENT_THAT_HOLD: f64 = 95.0;
const MAX_HALF_WIDTH: f64 = 0.15;

const CAPTION: &str = "\
Counts and bytes under eBPF. An entry is the count or the bytes of one function in one rank. An entry
that is not exact has a lower bound, a range or neither. Without a range it counts as infinitely wide.";

struct CountsRun<'a> {
    rig: &'a BenchRig,
    table: ResultTable,
    all: ClaimTally,
}

pub fn measure(rig: &BenchRig, filter: &RowFilter) -> Result<Vec<ResultTable>> {
    let header = [
        "Program",
        "MPI",
        "Exact",
        "Wrong",
        "Not exact",
        "≥",
        "False ≥",
        "Ranges",
        "Hold",
        "Median range",
    ];
    let mut run =
        CountsRun { rig, table: ResultTable::new(CAPTION, &header), all: ClaimTally::default() };
    let is_chosen = |name| filter.includes(&format!("counts: {name}"));
    for pattern in PATTERNS.iter().filter(|it| is_chosen(it.name)) {
        let cycles = rig.pick(pattern.cycles, pattern.cycles / 10);
        let truth = [pattern.truth(cycles), pattern.truth(cycles)];
        for &mpi in &rig.mpis {
            let line =
                rig.job(mpi, RankLayout::Pair, "phases", &pattern.arguments(rig.rate, cycles));
            run.add_row(pattern.name, mpi, &line, &truth)?;
        }
    }
    let half_width = (run.all.inexact > 0).then(|| run.all.half_widths.median());
    for (workload, full, quick) in APPLICATIONS.into_iter().filter(|it| is_chosen(it.0.name())) {
        for &mpi in rig.mpis.iter().filter(|&&mpi| workload.executable(rig, mpi).is_ok()) {
            step(format!("Counts: {} on {mpi}, by the PMPI library", workload.name()));
            let line = format!(
                "{} {}",
                mpi.launcher(RankLayout::Pair),
                workload.prepare(rig, mpi, rig.pick(full, quick))?
            );
            let reference = rig.observed("pmpi", &line)?.report;
            let truth =
                reference.job_with(2)?.ranks.iter().map(counted).collect::<Result<Vec<_>>>()?;
            run.add_row(workload.name(), mpi, &line, &truth)?;
        }
    }
    Ok(if run.table.is_empty() {
        Vec::new()
    } else {
        vec![run.table, targets(&run.all, half_width)]
    })
}

impl CountsRun<'_> {
    /// Runs a job under eBPF. `truth` is by rank.
    fn add_row(&mut self, name: &str, mpi: Mpi, line: &str, truth: &[TrueTotals]) -> Result<()> {
        step(format!("Counts: {name} on {mpi}"));
        let mut tally = ClaimTally::default();
        for _ in 0..self.rig.rounds(2) {
            for rank in &self.rig.observed("ebpf", line)?.report.job_with(truth.len())?.ranks {
                let truth = &truth[rank.rank as usize];
                self.all.add_rank(truth, &rank.calls);
                for fault in tally.add_rank(truth, &rank.calls) {
                    eprintln!("    rank {}, {fault}", rank.rank);
                }
            }
        }
        let counts = [
            tally.exact,
            tally.false_exact,
            tally.inexact,
            tally.lower_bounds,
            tally.false_lower_bounds,
            tally.ranges,
            tally.ranges_that_hold,
        ];
        let cells =
            [name.into(), mpi.to_string()].into_iter().chain(counts.map(|it| it.to_string()));
        self.table.row(cells.chain([plus_minus(tally.half_widths.median())]));
        Ok(())
    }
}

/// A rank's calls in a run under the PMPI library.
fn counted(rank: &BenchRank) -> Result<TrueTotals> {
    ensure!(
        rank.calls.values().all(|calls| calls.exact),
        "the PMPI library's counts are not exact"
    );
    let calls = rank.calls.iter();
    Ok(calls
        .map(|(name, it)| (name.clone(), TrueCalls { count: it.count, bytes: it.bytes }))
        .collect())
}

/// `half_width` is the median over the patterns alone, whose time between calls is known.
fn targets(all: &ClaimTally, half_width: Option<f64>) -> ResultTable {
    let mut table =
        ResultTable::new("Counts and bytes, over all rows.", &["Quantity", "Measured", "Target"]);
    let enough = verdict(format!("≥ {MIN_ENTRIES}"), all.inexact >= MIN_ENTRIES);
    table.row(["entries that are not exact".into(), all.inexact.to_string(), enough]);
    for (name, count) in
        [("wrong exact entries", all.false_exact), ("false ≥", all.false_lower_bounds)]
    {
        table.row([name.into(), count.to_string(), verdict(0, count == 0)]);
    }
    let held = 100.0 * all.ranges_that_hold as f64 / all.ranges as f64;
    table.row([
        "ranges that hold the truth".into(),
        format!("{} of {}", all.ranges_that_hold, all.ranges),
        verdict(format!("≥ {MIN_PERCENT_THAT_HOLD}%"), held >= MIN_PERCENT_THAT_HOLD),
    ]);
    if let Some(width) = half_width {
        let target = verdict(plus_minus(MAX_HALF_WIDTH), width <= MAX_HALF_WIDTH);
        table.row([
            format!("median range at {WORK_US} µs between calls"),
            plus_minus(width),
            target,
        ]);
    }
    table
}

fn plus_minus(fraction: f64) -> String {
    if fraction.is_finite() { format!("±{:.1}%", fraction * 100.0) } else { "none".into() }
}

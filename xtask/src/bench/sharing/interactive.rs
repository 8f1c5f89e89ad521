//! A short job that begins while a long one runs.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::column::{RIVALS, SharingColumn, ratio_cell, yes_or_no};
use super::mixes::{EVEN, MixJob};
use crate::bench::mpi::Mpi;
use crate::bench::rig::BenchRig;
use crate::bench::sample::{Measurements, turns};
use crate::bench::table::{ResultTable, verdict};
use crate::shell::step;

pub const NAME: &str = "interactive";

const LONG: MixJob = MixJob { index: 0, program: EVEN, heavy: None, length: 1.2 };
const SHORT: MixJob = MixJob { index: 1, program: EVEN, heavy: None, length: 0.32 };
const DELAY_S: f64 = 1.0;
const LIMIT: f64 = 1.2;

/// Whether a column is measured. Under `serial` the short job would only wait, and without freezing
/// it can take minutes.
fn is_shown(column: &SharingColumn) -> bool {
    !RIVALS.contains(column) && *column != SharingColumn::Serial
}

pub fn measure(rig: &BenchRig, columns: &[SharingColumn], rounds: usize) -> Result<ResultTable> {
    let columns: Vec<SharingColumn> = columns.iter().copied().filter(is_shown).collect();
    let caption = format!(
        "An interactive job that begins {DELAY_S} s into a long one: its time, over its time \
         alone. Median and range, rounds: {rounds}."
    );
    let mut header = vec!["MPI", "Alone, s"];
    header.extend(columns.iter().map(|column| column.name()));
    header.extend(["Same results", "Target"]);
    let mut table = ResultTable::new(caption, &header);

    let runs: Vec<_> = [None].into_iter().chain(columns.iter().copied().map(Some)).collect();
    for &mpi in &rig.mpis {
        step(format!("Sharing: {NAME} on {mpi}"));
        let mut times = vec![Measurements::default(); runs.len()];
        let mut results = BTreeSet::new();
        for index in (0..rounds).flat_map(|round| turns(round, runs.len())) {
            let (seconds, result) = run(rig, mpi, runs[index])?;
            times[index].push(seconds);
            results.insert(result);
        }
        let ratios: Vec<_> = times[1..].iter().map(|time| time.over(&times[0])).collect();
        let mut row = vec![mpi.to_string(), times[0].spread(2)];
        row.extend(ratios.iter().map(ratio_cell));
        row.push(yes_or_no(results.len() == 1));
        let adaptive = columns.iter().position(|&column| column == SharingColumn::Adaptive);
        row.extend(adaptive.map(|index| {
            verdict(format!("≤ {LIMIT}"), ratios[index].median() <= LIMIT && results.len() == 1)
        }));
        table.row(row);
    }
    Ok(table)
}

/// Returns the short job's seconds from when it was due to start, and its result. With no column it
/// runs alone.
fn run(rig: &BenchRig, mpi: Mpi, column: Option<SharingColumn>) -> Result<(f64, String)> {
    let long = LONG.prepare(rig, mpi, "")?;
    let short = format!("sleep {DELAY_S}; {}", SHORT.prepare(rig, mpi, "")?);
    let arguments: &[&str] = match column {
        None => &["--policy", "none", &short],
        Some(SharingColumn::Adaptive) => {
            &["--policy", "adaptive", "--interactive", "2", &long, &short]
        }
        Some(column) => &["--policy", column.policy(), &long, &short],
    };
    let run = rig.lockstep("corun", arguments)?;
    run.report.job_with(2)?;
    let wall_s = run.report.jobs.last().context("the report has no job")?.wall_s;
    Ok((wall_s - DELAY_S, SHORT.result(rig, &run.printed)?))
}

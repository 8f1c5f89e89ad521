//! Jobs on the same two cores: each mix of jobs under each way of sharing.

mod column;
mod interactive;
pub mod mixes;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use self::column::{RIVALS, SharingColumn, ratio_cell, yes_or_no};
use self::mixes::{MIXES, Mix, MixProgram, MixTarget};
use super::filter::RowFilter;
use super::mpi::Mpi;
use super::rig::BenchRig;
use super::sample::{Measurements, turns};
use super::table::{ResultTable, verdict};
use crate::shell::step;

/// `adaptive` may take at most this multiple of the time of the best other column.
const NEAR_THE_BEST: f64 = 1.05;

/// A run of one of [`RIVALS`] is stopped at this multiple of the serial time, when it can no longer
/// be the best.
const CUT_OFF: f64 = 1.25;

/// The columns to measure.
#[derive(Args)]
pub struct ColumnSelection {
    /// In `sharing`, run only these columns, and `serial` as their base
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    columns: Vec<SharingColumn>,
}

impl ColumnSelection {
    /// The chosen columns. `Serial` is always the first.
    fn columns(&self) -> Vec<SharingColumn> {
        let is_chosen = |column: &SharingColumn| {
            *column == SharingColumn::Serial
                || self.columns.is_empty()
                || self.columns.contains(column)
        };
        SharingColumn::value_variants().iter().copied().filter(is_chosen).collect()
    }
}

pub fn needs_hpcc(filter: &RowFilter) -> bool {
    MIXES.iter().any(|mix| matches!(mix.programs[0], MixProgram::Hpcc) && filter.includes(mix.name))
}

pub fn measure(
    rig: &BenchRig,
    filter: &RowFilter,
    selection: &ColumnSelection,
) -> Result<Vec<ResultTable>> {
    let (columns, rounds) = (selection.columns(), rig.rounds(9));
    let mixes = MIXES.iter().filter(|mix| filter.includes(mix.name));
    let mut tables = vec![measure_mixes(rig, mixes, &columns, rounds)?];
    if filter.includes(interactive::NAME) {
        tables.push(interactive::measure(rig, &columns, rounds)?);
    }
    Ok(tables)
}

fn measure_mixes<'a>(
    rig: &BenchRig,
    mixes: impl Iterator<Item = &'a Mix>,
    columns: &[SharingColumn],
    rounds: usize,
) -> Result<ResultTable> {
    let caption = format!(
        "Sharing two cores: time until all jobs end, over their time in turn. \
         Median and range, rounds: {rounds}. `cut` is a run that was stopped at {CUT_OFF} or later."
    );
    let mut header = vec!["Mix", "MPI", "In turn, s"];
    header.extend(columns[1..].iter().map(|column| column.name()));
    header.extend(["Same results", "Target", "Against the best other"]);
    let mut table = ResultTable::new(caption, &header);
    for mix in mixes {
        for &mpi in &rig.mpis {
            let cells =
                match mix.programs.iter().try_for_each(|it| it.executable(rig, mpi).map(drop)) {
                    Ok(()) => MixRuns::take(rig, mix, mpi, columns, rounds)?.cells(mix, columns),
                    Err(error) => vec![format!("skipped: {error}")],
                };
            table.row([mix.name.into(), mpi.to_string()].into_iter().chain(cells));
        }
    }
    Ok(table)
}

/// All runs of one mix on one MPI.
#[derive(Default)]
struct MixRuns {
    /// The times in seconds. A run that was cut off counts as infinite.
    times: BTreeMap<SharingColumn, Measurements>,
    results: BTreeSet<Vec<String>>,
}

impl MixRuns {
    fn take(
        rig: &BenchRig,
        mix: &Mix,
        mpi: Mpi,
        columns: &[SharingColumn],
        rounds: usize,
    ) -> Result<Self> {
        step(format!("Sharing: {} on {mpi}", mix.name));
        let mut runs = Self::default();
        let order = (0..rounds).flat_map(|round| turns(round, columns.len()));
        for column in order.map(|index| columns[index]).filter(|column| column.applies_to(mpi)) {
            let in_turn =
                runs.times.get(&SharingColumn::Serial).filter(|_| RIVALS.contains(&column));
            let limit_s = in_turn.map(|time| CUT_OFF * time.median());
            let ended = run(rig, mix, mpi, column, limit_s)?;
            let seconds = ended.as_ref().map_or(f64::INFINITY, |&(seconds, _)| seconds);
            runs.times.entry(column).or_default().push(seconds);
            runs.results.extend(ended.map(|(_, results)| results));
        }
        Ok(runs)
    }

    fn ratio(&self, column: SharingColumn, base: SharingColumn) -> Option<Measurements> {
        Some(self.times.get(&column)?.over(self.times.get(&base)?))
    }

    fn cells(&self, mix: &Mix, columns: &[SharingColumn]) -> Vec<String> {
        let over_turn = |column| self.ratio(column, SharingColumn::Serial);
        let is_same = self.results.len() == 1;
        let judge = |column: SharingColumn, limit: f64| {
            let is_met = over_turn(column)?.median() <= limit && is_same;
            Some(verdict(format!("{} ≤ {limit:.2}", column.name()), is_met))
        };
        let targets = [
            match mix.target {
                MixTarget::Median(limit) | MixTarget::AheadOfYield(limit) => {
                    judge(SharingColumn::Adaptive, limit)
                }
                MixTarget::NearlyAlways(limit) => {
                    over_turn(SharingColumn::Adaptive).map(|ratios| {
                        let ratios = ratios.sorted();
                        let (within, all) =
                            (ratios.partition_point(|&it| it <= limit), ratios.len());
                        let target = format!("adaptive ≤ {limit:.2} in {within} of {all} rounds");
                        verdict(target, 9 * within >= 8 * all && is_same)
                    })
                }
            },
            mix.gang_limit.and_then(|limit| judge(SharingColumn::Gang, limit)),
        ];
        let mut cells = vec![self.times[&SharingColumn::Serial].spread(2)];
        cells.extend(
            columns[1..].iter().map(|&it| over_turn(it).as_ref().map_or("-".into(), ratio_cell)),
        );
        cells.push(yes_or_no(is_same));
        cells.push(targets.into_iter().flatten().collect::<Vec<_>>().join(", "));
        cells.extend(self.against_the_best().map(|(best, ratio)| {
            let is_race =
                best == SharingColumn::Yield && matches!(mix.target, MixTarget::AheadOfYield(_));
            let limit = if is_race { 1.0 } else { NEAR_THE_BEST };
            verdict(format!("{ratio:.2} of {}, ≤ {limit:.2}", best.name()), ratio <= limit)
        }));
        cells
    }

    /// The other column that `adaptive` fares worst against, and the ratio to it.
    fn against_the_best(&self) -> Option<(SharingColumn, f64)> {
        let others = self.times.keys().filter(|&&column| column != SharingColumn::Adaptive);
        others
            .filter_map(|&other| {
                Some((other, self.ratio(SharingColumn::Adaptive, other)?.median()))
            })
            .max_by(|(_, a), (_, b)| a.total_cmp(b))
    }
}

/// Runs a mix once. Returns the seconds until all jobs ended and their results, or `None` if the
/// run was cut off.
fn run(
    rig: &BenchRig,
    mix: &Mix,
    mpi: Mpi,
    column: SharingColumn,
    limit_s: Option<f64>,
) -> Result<Option<(f64, Vec<String>)>> {
    let setting =
        if column == SharingColumn::Yield { "OMPI_MCA_mpi_yield_when_idle=1" } else { "" };
    let (timeout, excuse) = limit_s.map_or_else(Default::default, |limit_s| {
        let timeout = format!("timeout --foreground {limit_s:.2}");
        (timeout, " || { test $? = 124 && echo ' cut=1'; }")
    });
    let jobs = mix.jobs();
    let lines =
        jobs.iter().map(|job| Ok(job.prepare(rig, mpi, &format!("{setting} {timeout}"))? + excuse));
    let lines: Vec<String> = lines.collect::<Result<_>>()?;
    let arguments =
        ["--policy", column.policy()].into_iter().chain(lines.iter().map(String::as_str));
    let run = rig.lockstep("corun", &Vec::from_iter(arguments))?;
    if run.printed.text("cut").is_ok() {
        return Ok(None);
    }
    for (job, reported) in jobs.iter().zip(&run.report.jobs) {
        let (seen, all) = (reported.ranks.len(), job.program.observed_ranks());
        ensure!(seen == all, "lockstep saw {seen} of {all} ranks");
    }
    let results = jobs.iter().map(|job| job.result(rig, &run.printed));
    Ok(Some((run.report.wall_s, results.collect::<Result<_>>()?)))
}

/// The time of a mix under `adaptive`, over its time in turn.
pub fn adaptive_ratio(rig: &BenchRig, mix: &Mix, rounds: usize) -> Result<Measurements> {
    let columns = [SharingColumn::Serial, SharingColumn::Adaptive];
    let runs = MixRuns::take(rig, mix, rig.mpis[rig.mpis.len() - 1], &columns, rounds)?;
    Ok(runs.ratio(SharingColumn::Adaptive, SharingColumn::Serial).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adaptive_is_held_against_the_fastest_other_column() {
        let mut runs = MixRuns::default();
        for (&column, seconds) in
            SharingColumn::value_variants().iter().zip([8., f64::INFINITY, 4., 9., 5.])
        {
            runs.times.entry(column).or_default().push(seconds);
        }
        runs.results.insert(Default::default());
        let cells = runs.cells(&MIXES[0], SharingColumn::value_variants());
        assert_eq!(cells[..3], ["8.00", "cut", "0.50"]);
        assert_eq!(cells[5..], ["yes", "adaptive ≤ 0.66: met", "1.25 of yield, ≤ 1.00: MISSED"]);
    }
}

//! Replays a job log under each algorithm, and compares the results.

use std::thread;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use lockstep_place::replay::{Replay, ReplayOutcome, ReplayTimes};
use lockstep_place::{Algorithm, CommPattern, LoggedJob};
use lockstep_text::figures::plural;
use lockstep_text::table::Column;
use lockstep_text::terminal::DIM;
use serde::Serialize;

use super::format::{SCHEMA, change, table};

/// One algorithm's results over the whole log.
#[derive(Serialize)]
pub struct AlgorithmScore {
    pub algorithm: Algorithm,
    /// The mean communication cost, when jobs run for as long as the log says.
    pub mean_cost: Option<f64>,
    /// The totals when each job's run time is modelled from its placement.
    #[serde(flatten)]
    pub times: ReplayTimes,
    #[serde(skip)]
    pub hop_log: String,
    #[serde(skip)]
    pub switch_log: String,
}

#[derive(Serialize)]
struct SimulationJson<'a> {
    schema: u32,
    pattern: CommPattern,
    jobs: usize,
    scored_jobs: usize,
    skipped_unusable: usize,
    skipped_too_large: usize,
    skipped_elsewhere: usize,
    skipped_sharing: usize,
    out_of_order: usize,
    /// The mean cost on the nodes that the log gives.
    slurm_mean_cost: Option<f64>,
    /// If only one algorithm was replayed, its fields are repeated at the top level.
    #[serde(flatten)]
    only: Option<&'a AlgorithmScore>,
    results: &'a [AlgorithmScore],
}

/// Replays the log for each algorithm, with logged and with modelled run times, all in parallel.
/// A progress bar is shown only on a terminal.
pub fn compare(
    replay: &Replay,
    algorithms: &[Algorithm],
    keep_logs: bool,
) -> Result<Vec<AlgorithmScore>> {
    // Search takes far longer than the others, so the bar follows only the last algorithm.
    let slowest = algorithms.last().copied();
    let bar = ProgressBar::new(2 * replay.jobs.len() as u64).with_style(
        ProgressStyle::with_template("Replaying {wide_bar} {percent:>3}%, {eta} left")?,
    );
    let baseline = replay.as_logged(Algorithm::Default, |_, _| {});
    let scores = thread::scope(|scope| {
        let threads = algorithms.iter().map(|&algorithm| {
            let bar = if Some(algorithm) == slowest { bar.clone() } else { ProgressBar::hidden() };
            let baseline = &baseline;
            scope.spawn(move || score(replay, algorithm, baseline, keep_logs, &bar))
        });
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().ok().flatten()).collect()
    });
    bar.finish_and_clear();
    Option::ok_or_else(scores, || anyhow!("a replay failed"))
}

fn score(
    replay: &Replay,
    algorithm: Algorithm,
    baseline: &[ReplayOutcome],
    keep_logs: bool,
    bar: &ProgressBar,
) -> Option<AlgorithmScore> {
    thread::scope(|scope| {
        let modelled = scope.spawn(|| replay.as_modelled(algorithm, baseline, || bar.inc(1)));
        let (mut hop_log, mut switch_log) = (String::new(), String::new());
        let logged = replay.as_logged(algorithm, |index, given| {
            bar.inc(1);
            if keep_logs {
                let job = &replay.jobs[index];
                let (name, profile) = (&job.record.name, job.request.profile);
                let job = LoggedJob { name, id: index as u64 + 1, profile };
                hop_log += &given.hop_record(&job);
                switch_log += &given.switch_record(&job);
            }
        });
        let times = replay.times(&modelled.join().ok()?);
        Some(AlgorithmScore {
            algorithm,
            mean_cost: replay.mean_cost(&logged),
            times,
            hop_log,
            switch_log,
        })
    })
}

pub fn json<'a>(
    replay: &Replay,
    pattern: CommPattern,
    scores: &'a [AlgorithmScore],
) -> impl Serialize + use<'a> {
    SimulationJson {
        schema: SCHEMA,
        pattern,
        jobs: replay.jobs.len(),
        scored_jobs: replay.jobs.iter().filter(|job| job.is_scored()).count(),
        skipped_unusable: replay.unusable,
        skipped_too_large: replay.too_large,
        skipped_elsewhere: replay.elsewhere,
        skipped_sharing: replay.sharing,
        out_of_order: replay.out_of_order(),
        slurm_mean_cost: slurm_mean_cost(replay),
        only: scores.first().filter(|_| scores.len() == 1),
        results: scores,
    }
}

fn slurm_mean_cost(replay: &Replay) -> Option<f64> {
    replay.mean_cost(&replay.as_placed()?)
}

/// A table of the scores, with each one's change from the first. Costs are compared with Slurm's, if
/// the log has its nodes.
pub fn text(replay: &Replay, scores: &[AlgorithmScore]) -> String {
    let (first, by_slurm) = (&scores[0], slurm_mean_cost(replay));
    let logged = by_slurm.map(|cost| {
        let mut row: [String; 8] = Default::default();
        (row[0], row[1]) = ("Slurm, as logged".into(), format!("{cost:.3}"));
        row
    });
    let hours = |seconds: f64| format!("{:.1}", seconds / 3600.0);
    let rows = scores.iter().map(|AlgorithmScore { algorithm, mean_cost, times, .. }| {
        [
            algorithm.to_string(),
            mean_cost.map_or_else(|| "-".to_owned(), |cost| format!("{cost:.3}")),
            change(mean_cost.unwrap_or(0.0), by_slurm.or(first.mean_cost).unwrap_or(0.0)),
            hours(times.run_time_s),
            change(times.run_time_s, first.times.run_time_s),
            hours(times.wait_s),
            change(times.wait_s, first.times.wait_s),
            format!("{:.1}%", times.utilisation * 100.0),
        ]
    });
    let titles = ["Algorithm", "mean cost", "", "run, h", "", "wait, h", "", "utilisation"];
    let mut columns = titles.map(Column::right);
    columns[0] = Column::left(titles[0]);
    let mut text = table(columns, logged.into_iter().chain(rows));
    text += &format!(
        "\n  {DIM}Times are modelled, and summed over jobs. Utilisation falls as jobs get faster.{DIM:#}\n"
    );
    if !replay.has_logged_nodes() {
        if replay.jobs.iter().any(|job| job.record.placed.is_some()) {
            let why = if replay.is_divided {
                "--divisor is given"
            } else {
                "the topology lacks its nodes"
            };
            text += &format!("  NodeList is not used, since {why}.\n");
        }
        if replay.jobs.iter().any(|job| job.request.nodes == 1) {
            text +=
                "  Every job takes whole nodes, so waits are too long if small jobs shared them.\n";
        }
    }
    if first.mean_cost.is_none() {
        text += "  There is no cost, since no comm job has two nodes or more.\n";
    }
    if !skipped(replay).is_empty() {
        text += &format!("  Skipped: {}.\n", skipped(replay));
    }
    if let late @ 1.. = replay.out_of_order() {
        text += &format!(
            "  Waits are too long: the log lists {} after a later one. Sort it by submit time.\n",
            plural(late, "job")
        );
    }
    text
}

/// How many of the log's jobs were left out, and why.
pub fn skipped(replay: &Replay) -> String {
    let causes = [
        (replay.unusable, "with no size or run time"),
        (replay.too_large, "larger than the cluster (see --divisor)"),
        (replay.elsewhere, "on nodes that the topology lacks or does not connect"),
        (replay.sharing, "on a node that another job had too"),
    ];
    let causes = causes.iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(causes.map(|&(count, why)| format!("{} {why}", plural(count, "job"))))
        .join(", and ")
}

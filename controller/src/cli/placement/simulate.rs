//! `lockstep simulate`: replays a job log under each algorithm, and compares them.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use lockstep_place::replay::{Outcome, Replay, Rules, Times};
use lockstep_place::{Algorithm, LoggedJob, Pattern, workload};
use lockstep_report::summary::figures::{fit, plural};
use serde::Serialize;

use super::{BOLD, DIM, Network, SCHEMA, change, plot, table};
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  lockstep simulate --topology topology.conf --workload 2024.swf --divisor 64 --plot compare.svg
  lockstep simulate --topology topology.conf --workload 2024.swf --algorithm search --pattern rd";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    network: Network,
    /// The job log: SWF, or the columns Job_name Submit Runtime Nodes Comment Perc
    #[arg(long, value_name = "FILE")]
    workload: PathBuf,
    /// What to compare, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = super::algorithms())]
    algorithm: Vec<Algorithm>,
    /// The pattern of every job
    #[arg(long, default_value = "rhvd", ignore_case = true, value_parser = super::patterns())]
    pattern: Pattern,
    /// Divide each job's size by this to get its nodes: for SWF, the processors in a node
    #[arg(long, value_name = "D", default_value = "1")]
    divisor: NonZeroU64,
    /// Replay only the first N jobs that can run
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How much of a comm job's time is communication, where the log does not say
    #[arg(long, value_name = "PERCENT", default_value = "50%", value_parser = share)]
    comm_share: f64,
    /// Plot the comparison in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Write each job's costs here; for one algorithm
    #[arg(long, value_name = "FILE")]
    hop_log: Option<PathBuf>,
    /// Write each job's leaves here; for one algorithm
    #[arg(long, value_name = "FILE")]
    switch_log: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|it| (0.0..=100.0).contains(it));
    percent.map(|percent: f64| percent / 100.0).ok_or("expected a percentage from 0 to 100")
}

/// How one algorithm did.
#[derive(Serialize)]
pub struct Score {
    pub algorithm: Algorithm,
    /// With the run times of the log.
    pub mean_cost: Option<f64>,
    /// With the run times of the model.
    #[serde(flatten)]
    pub times: Times,
    #[serde(skip)]
    hop_log: String,
    #[serde(skip)]
    switch_log: String,
}

#[derive(Serialize)]
struct Json<'a> {
    schema: u32,
    pattern: Pattern,
    jobs: usize,
    scored_jobs: usize,
    skipped_unusable: usize,
    skipped_too_large: usize,
    out_of_order: usize,
    /// A lone result is given at the top as well.
    #[serde(flatten)]
    only: Option<&'a Score>,
    results: &'a [Score],
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let is_wanted = |it: &Algorithm| args.algorithm.is_empty() || args.algorithm.contains(it);
    let algorithms: Vec<Algorithm> = Algorithm::ALL.into_iter().filter(is_wanted).collect();
    ensure!(
        !args.wants_logs() || algorithms.len() == 1,
        "the hop and switch logs need one --algorithm"
    );
    for output in [&args.plot, &args.hop_log, &args.switch_log].into_iter().flatten() {
        super::check_output(output, &[&args.network.topology, &args.workload])?;
    }
    let topology = args.network.load()?;
    let log = workload::load(&args.workload)?;
    let (pattern, divisor, comm_share) = (args.pattern, args.divisor, args.comm_share);
    let rules = Rules { pattern, divisor, limit: args.jobs.map(NonZeroUsize::get), comm_share };
    let replay = Replay::new(&topology, &log, rules);
    ensure!(
        !replay.jobs.is_empty(),
        "{}: no job can run: {}",
        args.workload.display(),
        skipped(&replay)
    );

    let scores = compare(&replay, &algorithms, args.wants_logs())?;
    let title = format!("{} on {}", file_name(&args.workload), file_name(&args.network.topology));
    let (jobs, nodes) = (plural(replay.jobs.len(), "job"), plural(topology.nodes().len(), "node"));
    let subtitle = format!("{jobs}, {nodes}, pattern {pattern}");
    if let Some(path) = &args.plot {
        super::write_output(path, &plot::draw(&title, &subtitle, &scores))?;
    }
    for (path, text) in
        [(&args.hop_log, &scores[0].hop_log), (&args.switch_log, &scores[0].switch_log)]
    {
        path.iter().try_for_each(|path| super::write_output(path, text))?;
    }
    if args.json {
        super::print_json(&Json {
            schema: SCHEMA,
            pattern,
            jobs: replay.jobs.len(),
            scored_jobs: replay.jobs.iter().filter(|job| job.is_scored()).count(),
            skipped_unusable: replay.unusable,
            skipped_too_large: replay.too_large,
            out_of_order: replay.out_of_order(),
            only: scores.first().filter(|_| scores.len() == 1),
            results: &scores,
        })?;
    } else {
        terminal::print(&format!(
            "{BOLD}{title}{BOLD:#}: {subtitle}\n\n{}",
            text(&replay, &scores)
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn wants_logs(&self) -> bool {
        self.hop_log.is_some() || self.switch_log.is_some()
    }
}

/// Replays the log twice for each algorithm, all at once. The bar shows only on a terminal.
fn compare(replay: &Replay, algorithms: &[Algorithm], keep_logs: bool) -> Result<Vec<Score>> {
    // Search takes far longer than the others, so it alone says how far the work has come.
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
    baseline: &[Outcome],
    keep_logs: bool,
    bar: &ProgressBar,
) -> Option<Score> {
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
        Some(Score { algorithm, mean_cost: replay.mean_cost(&logged), times, hop_log, switch_log })
    })
}

fn text(replay: &Replay, scores: &[Score]) -> String {
    let first = &scores[0];
    let hours = |seconds: f64| format!("{:.1}", seconds / 3600.0);
    let rows = scores.iter().map(|Score { algorithm, mean_cost, times, .. }| {
        [
            algorithm.to_string(),
            mean_cost.map_or_else(|| "-".to_owned(), |cost| format!("{cost:.3}")),
            change(mean_cost.unwrap_or(0.0), first.mean_cost.unwrap_or(0.0)),
            hours(times.run_time_s),
            change(times.run_time_s, first.times.run_time_s),
            hours(times.wait_s),
            change(times.wait_s, first.times.wait_s),
            format!("{:.1}%", times.utilisation * 100.0),
        ]
    });
    let heading = ["Algorithm", "mean cost", "", "run, h", "", "wait, h", "", "utilisation"];
    let mut text = table(heading, 1, &Vec::from_iter(rows));
    text += &format!(
        "\n  {DIM}Times are modelled, and summed over jobs. Utilisation falls as jobs get faster.{DIM:#}\n"
    );
    if replay.unusable + replay.too_large > 0 {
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

fn skipped(replay: &Replay) -> String {
    let causes = [
        (replay.unusable, "with no size or run time"),
        (replay.too_large, "larger than the cluster (see --divisor)"),
    ];
    let causes = causes.iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(causes.map(|&(count, why)| format!("{} {why}", plural(count, "job"))))
        .join(", and ")
}

fn file_name(path: &Path) -> String {
    fit(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(), 36)
}

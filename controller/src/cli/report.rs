//! `lockstep report`: shows, converts or compares the reports of jobs and of JSON files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use lockstep_model::{Answer, JobId, LiveJob, Query, QueryError, Reply, Request, RequestError};
use lockstep_report::{Comparison, Destination, JobReport, Report, SharingReport, text};

use super::json::JsonFlag;
use crate::client::{Client, Unanswered, unexpected};

pub const EXAMPLES: &str = "\
A number is a job of the cluster; write ./7 for a file named 7, and - for standard input.

Examples:
  lockstep report solver.json
  lockstep report 42 --report job42.html
  lockstep report before.json --compare after.json";

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print JSON, as one line, in place of the summary")))]
pub struct Args {
    /// A job's id, or a JSON report
    #[arg(value_name = "JOB|FILE")]
    source: PathBuf,
    /// Show what changed from the first run to this one
    #[arg(long, value_name = "JOB|FILE")]
    compare: Option<PathBuf>,
    /// Write the result to this .html or .json file; may be repeated
    #[arg(long, value_name = "FILE")]
    report: Vec<PathBuf>,
    #[command(flatten)]
    json: JsonFlag,
    /// Do nothing, and succeed, if no such job was seen; for scripts such as an epilog
    #[arg(long)]
    if_seen: bool,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let report = match args.load(&args.source) {
        Err(error) if args.if_seen && error.is::<NoSuchJob>() => return Ok(ExitCode::SUCCESS),
        report => report,
    };
    let destinations: Vec<Destination> =
        args.report.iter().map(|path| Destination::check(path)).collect::<Result<_>>()?;
    ensure!(
        !destinations.iter().any(Destination::is_timeline),
        "a stored report has no timeline; give --report FILE.pftrace to `lockstep run` or `corun`"
    );
    for source in args.compare.iter().chain([&args.source]) {
        let is_kept = !destinations.iter().any(|destination| destination.is(source));
        ensure!(is_kept, "--report would replace {}, which is being read", source.display());
    }
    let report = report?;
    if let Some(second) = &args.compare {
        let comparison =
            Comparison::new((&label(&args.source), &report), (&label(second), &args.load(second)?));
        destinations.iter().try_for_each(|file| file.write_comparison(&comparison))?;
        args.json.print(&comparison, || text::of_comparison(&comparison))?;
    } else {
        destinations.iter().try_for_each(|file| file.write(&report))?;
        args.json.print(&report, || text::of_report(&report))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn label(source: &Path) -> String {
    let word = source.to_string_lossy();
    word.parse::<u64>().map_or_else(|_| word.to_string(), |job| format!("job {job}"))
}

impl Args {
    fn load(&self, source: &Path) -> Result<Report> {
        // Besides plain ids, agents name external jobs like 1234.0, 1234.batch or 4711-90210.
        let is_job = |word: &str| {
            let may_be_job = word.starts_with(|c: char| c.is_ascii_digit()) && !word.contains('/');
            word.parse::<u64>().is_ok()
                || may_be_job && !word.ends_with(".json") && !source.exists()
        };
        match source.to_str() {
            Some(word) if is_job(word) => fetch(&self.client, word),
            _ => Report::read(source),
        }
    }
}

/// The daemons answered, and none knows the job. `--if-seen` ignores this error and no other.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NoSuchJob(String);

/// The controller's report of the job with this id, or else that of the jobs that agents know by
/// this name.
fn fetch(client: &Client, name: &str) -> Result<Report> {
    let Ok(id) = name.parse() else { return fetch_external(client, name) };
    let error = match client.request(Request::Report(JobId(id))) {
        Ok(Reply::Report(json)) => return Report::from_json(json.as_str()),
        Ok(other) => return unexpected(&other),
        Err(error) => error,
    };
    if let Some(Unanswered::NoController) = error.downcast_ref() {
        return fetch_external(client, name);
    }
    match error.downcast_ref() {
        // The controller is out of reach or has no such job of ours, and the id may be Slurm's.
        None | Some(RequestError::NoSuchJob(_) | RequestError::OtherUsersJob(_)) => {
            fetch_external(client, name).map_err(|external| match external.is::<NoSuchJob>() {
                true => NoSuchJob(format!("{error:#}")).into(),
                false => error,
            })
        }
        Some(_) => Err(error),
    }
}

/// The report of the external jobs that agents know as `name`, such as the steps of a Slurm job.
/// It is assembled here, since an agent need not have a controller.
fn fetch_external(client: &Client, name: &str) -> Result<Report> {
    let mut jobs: BTreeMap<(Option<JobId>, String), Vec<LiveJob>> = BTreeMap::new();
    for (node, answer) in client.ask(Some(name), Query::Report)? {
        let Ok(Answer::Jobs(parts)) = answer else {
            bail!("node {node}: {}", answer.err().unwrap_or(QueryError::NoAnswer))
        };
        for part in parts {
            let known_as = if part.job.is_some() { name } else { &part.local };
            jobs.entry((part.job, known_as.into())).or_default().push(part);
        }
    }
    if jobs.is_empty() {
        bail!(NoSuchJob(format!(
            "you have no job {name} that runs or has lately ended; for a file write ./{name}"
        )));
    }
    let jobs = jobs.into_iter().map(|((_, name), parts)| JobReport::of_external_job(&name, parts));
    Ok(Report::new(SharingReport::none(), jobs.collect()))
}

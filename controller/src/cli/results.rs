//! A job's report, put together from what each of its nodes observed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use lockstep_model::{
    Answer, Exit, JobId, JobInfo, JobResult, JobTotals, NodeCoverage, Query, Reply, Request,
    Results,
};
use lockstep_report::{JobCommand, JobReport, Report, Sharing};
use lockstep_sched::Policy;

use crate::client::{Client, Unanswered, unexpected};

const RUNNING: &str = "it is still running";

/// The daemons answered, and know no such job.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoSuchJob(String);

/// The report of a controller's job, or of the jobs that an agent knows by this name.
pub fn fetch(client: &Client, name: &str) -> Result<Report> {
    let refusal = match name.parse().map(|id| client.request(Request::Results(JobId(id)))) {
        Ok(Ok(Reply::Results(results))) => return of_cluster_job(client, *results),
        Ok(Ok(other)) => return unexpected(&other),
        Ok(Err(error)) if !matches!(error.downcast_ref(), Some(Unanswered::NoController)) => {
            Some(error)
        }
        _ => None,
    };
    match (of_observed_jobs(client, name), refusal) {
        (Err(error), Some(refusal)) if error.is::<NoSuchJob>() => {
            bail!(NoSuchJob(format!("{refusal:#}")))
        }
        (Err(_), Some(refusal)) => Err(refusal),
        (outcome, _) => outcome,
    }
}

fn of_cluster_job(
    client: &Client,
    Results { job, policy, slice_s, parts }: Results,
) -> Result<Report> {
    ensure!(job.started_at.is_some(), "job {} is {}, and has not run", job.id, job.state.name());
    let mut totals: Vec<JobTotals> = parts.iter().map(|part| part.totals.clone()).collect();
    let mut notes: Vec<String> = job.reason.iter().cloned().collect();
    let mut missing = 0;
    if job.state.is_final() {
        missing = job.nodes.len().saturating_sub(parts.len());
        notes.extend((missing > 0).then(|| format!("{missing} of its nodes reported nothing")));
    } else {
        notes.push(RUNNING.into());
        for (node, answer) in client.ask(Some(&job.id.to_string()), Query::Report)? {
            match answer {
                Ok(Answer::Jobs(jobs)) => totals
                    .extend(jobs.into_iter().filter(|it| !it.ended).map(|it| it.into_totals())),
                other => {
                    let cause = other.err().unwrap_or_default();
                    notes.push(format!("node {node} is missing: {cause}"));
                    missing += 1;
                }
            }
        }
    }
    let mut report = of_parts(&job, &parts, totals, notes);
    report.exact &= missing == 0;
    let policy = Policy::ALL.into_iter().find(|it| it.name() == policy).unwrap_or(Policy::None);
    let sharing = Sharing::new(policy, seconds(slice_s), None);
    Ok(Report::new(sharing, seconds(report.wall_s), vec![report]))
}

fn of_parts(
    job: &JobInfo,
    parts: &[JobResult],
    totals: Vec<JobTotals>,
    notes: Vec<String>,
) -> JobReport {
    let (mut totals, coverage) = JobTotals::merge(totals);
    totals.world_size = totals.world_size.or(job.needs.ranks);
    // Other nodes' parts end by being killed, which is not the job's end.
    let exit =
        parts.iter().filter_map(|part| part.exit).find(|exit| Some(exit.code()) == job.exit_code);
    let end = JobResult {
        job: job.id,
        exit: exit.or(job.exit_code.map(Exit::Code)),
        trouble: None,
        wall: seconds(job.elapsed_s.unwrap_or_default()),
        frozen: parts.iter().map(|part| part.frozen).max().unwrap_or_default(),
        description: parts
            .iter()
            .fold(Default::default(), |all: lockstep_model::Description, it| {
                all.or(it.description)
            }),
        totals,
    };
    let command = job.detail.as_ref().map(|detail| detail.command.clone()).unwrap_or_default();
    let report = JobReport::new(&JobCommand::Shell(command.into()), &end);
    finish(
        JobReport { name: job.name.clone(), exit_code: job.exit_code, ..report },
        coverage,
        notes,
    )
}

fn of_observed_jobs(client: &Client, name: &str) -> Result<Report> {
    let mut jobs: BTreeMap<(Option<JobId>, String), (bool, Vec<JobTotals>)> = BTreeMap::new();
    for (node, answer) in client.ask(Some(name), Query::Report)? {
        let Ok(Answer::Jobs(found)) = answer else {
            bail!("node {node}: {}", answer.err().unwrap_or_default())
        };
        for part in found {
            let key = (part.job, if part.job.is_some() { name.into() } else { part.local.clone() });
            let (is_running, totals) = jobs.entry(key).or_default();
            *is_running |= !part.ended;
            totals.push(part.into_totals());
        }
    }
    ensure!(
        !jobs.is_empty(),
        NoSuchJob(format!(
            "you have no job {name} that runs or has lately ended; for a file write ./{name}"
        ))
    );
    let report = |((id, local), (is_running, totals)): ((Option<JobId>, String), (bool, _))| {
        let (totals, coverage) = JobTotals::merge(totals);
        let wall = seconds(totals.ranks.iter().map(|rank| rank.wall_s).fold(0.0, f64::max));
        let command = JobCommand::Shell(totals.program.clone().unwrap_or_default().into());
        let (job, exit, description) = (id.unwrap_or(JobId(0)), None, Default::default());
        let end = JobResult {
            job,
            exit,
            wall,
            frozen: Duration::ZERO,
            description,
            totals,
            trouble: None,
        };
        let notes = [format!("known here as {local}")]
            .into_iter()
            .chain(is_running.then(|| RUNNING.into()));
        finish(
            JobReport { exit_code: None, ..JobReport::new(&command, &end) },
            coverage,
            notes.collect(),
        )
    };
    let reports: Vec<JobReport> = jobs.into_iter().map(report).collect();
    let wall = seconds(reports.iter().map(|job| job.wall_s).fold(0.0, f64::max));
    Ok(Report::new(Sharing::new(Policy::None, Duration::ZERO, None), wall, reports))
}

fn finish(mut report: JobReport, coverage: NodeCoverage, mut notes: Vec<String>) -> JobReport {
    if coverage == NodeCoverage::Uncertain {
        notes.push(
            "its launches used different nodes, so which ranks ran together is a guess".into(),
        );
        report.exact = false;
    }
    // Its nodes know the whole job's frozen time only at its end, and only if they never restarted.
    report.frozen_s = report.ranks.iter().map(|rank| rank.frozen_s).fold(report.frozen_s, f64::max);
    JobReport { note: (!notes.is_empty()).then(|| notes.join("; ")), ..report }
}

fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value).unwrap_or_default()
}

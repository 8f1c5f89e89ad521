//! `lockstep wait`, `cancel`, `suspend`, `resume` and `adopt`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::{Act, JobId, JobState, Request};

use super::job_id::job_id;
use crate::client::{Client, Unanswered};
use crate::terminal::{OWN_FAILURE, print, say};

#[derive(clap::Args)]
pub struct Args {
    /// The jobs' ids
    #[arg(required = true, value_name = "JOB", value_parser = job_id, value_delimiter = ',')]
    jobs: Vec<JobId>,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Args)]
pub struct WaitArgs {
    #[command(flatten)]
    jobs: Args,
    /// Print each job as JSON, as one line, when it has ended
    #[arg(long)]
    json: bool,
}

/// One refusal does not spare the other jobs.
pub fn act(Args { jobs, client }: &Args, act: Act) -> Result<ExitCode> {
    let mut done = 0;
    for &job in jobs {
        match client.request(Request::Act(job, act)) {
            Ok(_) => done += 1,
            Err(error) if error.is::<Unanswered>() => return Err(error),
            Err(refusal) => say(refusal),
        }
    }
    if act == Act::Suspend && done > 0 {
        say(
            "a suspended job keeps its memory and its place; some MPI transports time out after 30 s",
        );
    }
    Ok(ExitCode::from(if done == jobs.len() { 0 } else { OWN_FAILURE }))
}

pub fn wait(WaitArgs { jobs: Args { jobs, client }, json }: &WaitArgs) -> Result<ExitCode> {
    // A mistake should not show only after hours, and with no daemon at all there is no wait.
    jobs.iter().try_for_each(|&job| client.job(Request::Job(job)).map(drop))?;
    let codes: Vec<u8> =
        jobs.iter().map(|&job| wait_for(client, job, *json)).collect::<Result<_>>()?;
    Ok(codes.into_iter().find(|&code| code != 0).unwrap_or(0).into())
}

/// Returns the code to exit with.
pub fn wait_for(client: &Client, id: JobId, json: bool) -> Result<u8> {
    let job = client.follow(Request::Wait, id)?;
    if json {
        print(&(serde_json::to_string(&job)? + "\n"))?;
    } else if let Some(reason) = &job.reason {
        say(format_args!("job {id}, {}: {reason}", job.state.name()));
    }
    Ok(match (job.state, job.exit_code) {
        (JobState::Completed | JobState::Ended, _) => 0,
        (_, None | Some(0)) => OWN_FAILURE,
        (_, Some(code)) => code,
    })
}

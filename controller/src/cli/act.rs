//! `lockstep cancel`, `suspend`, `resume` and `adopt`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::{Act, JobId, Request};
use lockstep_text::terminal::say;

use super::job_id::job_id;
use crate::client::{Client, Unanswered};
use crate::exit::OWN_FAILURE;

#[derive(clap::Args)]
pub struct Args {
    /// The jobs' ids
    #[arg(required = true, value_name = "JOB", value_parser = job_id, value_delimiter = ',')]
    jobs: Vec<JobId>,
    #[command(flatten)]
    client: Client,
}

/// If the daemon refuses one job, the others are still acted on.
pub fn run(Args { jobs, client }: &Args, act: Act) -> Result<ExitCode> {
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

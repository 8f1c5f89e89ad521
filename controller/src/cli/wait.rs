//! `lockstep wait`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::{JobId, JobState, Request};
use lockstep_text::terminal::{print_json, say};

use super::job_id::job_id;
use super::json::JsonFlag;
use crate::client::Client;
use crate::exit::OWN_FAILURE;

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print each job as JSON, as one line, when it has ended")))]
pub struct Args {
    /// The jobs' ids
    #[arg(required = true, value_name = "JOB", value_parser = job_id, value_delimiter = ',')]
    jobs: Vec<JobId>,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    json: JsonFlag,
}

pub fn run(Args { jobs, client, json }: &Args) -> Result<ExitCode> {
    // Every id is checked first, so that a wrong one, or a missing daemon, fails at once.
    for &job in jobs {
        client.job(Request::Job(job))?;
    }
    let codes: Vec<u8> =
        jobs.iter().map(|&job| wait_for(client, job, json.is_set)).collect::<Result<_>>()?;
    Ok(codes.into_iter().find(|&code| code != 0).unwrap_or(0).into())
}

/// Waits for a job to end, and returns the code to exit with.
pub fn wait_for(client: &Client, id: JobId, json: bool) -> Result<u8> {
    let job = client.follow(Request::Wait, id)?;
    if json {
        print_json(&job)?;
    } else if let Some(reason) = &job.reason {
        say(format_args!("job {id}, {}: {reason}", job.state.name()));
    }
    Ok(match (job.state, job.exit_code) {
        (JobState::Completed | JobState::Ended, _) => 0,
        (_, None | Some(0)) => OWN_FAILURE,
        (_, Some(code)) => code,
    })
}

//! `lockstep logs`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::JobId;

use super::job_id::job_id;
use crate::client::Client;
use crate::logs;

#[derive(clap::Args)]
pub struct Args {
    /// The job's id
    #[arg(value_parser = job_id)]
    job: JobId,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    logs::print(&args.client, args.job, args.follow)?;
    Ok(ExitCode::SUCCESS)
}

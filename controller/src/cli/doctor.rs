//! `lockstep doctor`.

use std::process::ExitCode;

use anyhow::Result;

use super::json::JsonFlag;
use crate::doctor;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    json: JsonFlag,
}

/// Fails only if no job could be observed here.
pub fn run(args: &Args) -> Result<ExitCode> {
    let report = doctor::examine();
    args.json.print_indented(&report, || report.text())?;
    Ok(if report.route.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

//! The hidden commands that start a submitted job's ranks: `lockstep launch` and `lockstep pin`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use lockstep_launcher::CoreTable;

use crate::launch;

#[derive(clap::Args)]
pub struct LaunchArgs {
    /// The file in which the job's keeper has written how to start the ranks.
    file: PathBuf,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

pub fn start(LaunchArgs { file, command }: &LaunchArgs) -> Result<ExitCode> {
    launch::start(file, command)
}

#[derive(clap::Args)]
pub struct PinArgs {
    /// The parts of the table of every rank's cores. Without it, ranks take a node's cores in order.
    #[arg(long)]
    cores: Vec<CoreTable>,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

pub fn pin(PinArgs { cores, command }: PinArgs) -> Result<ExitCode> {
    let table = cores.into_iter().reduce(|first, next| CoreTable([first.0, next.0].concat()));
    launch::pin(table.as_ref(), &command)
}

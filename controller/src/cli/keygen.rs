//! `lockstep keygen`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use lockstep_wire::Key;

#[derive(clap::Args)]
pub struct Args {
    /// The file to make; an existing one is never replaced
    file: PathBuf,
}

pub fn run(Args { file }: &Args) -> Result<ExitCode> {
    Key::create(file).with_context(|| format!("cannot make the key {}", file.display()))?;
    Ok(ExitCode::SUCCESS)
}

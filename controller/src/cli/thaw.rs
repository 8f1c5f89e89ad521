//! `lockstep thaw`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_agent::freezer::{Frozen, thaw_all};
use lockstep_text::printable;
use serde_json::json;

use crate::terminal::{OWN_FAILURE, print, say};

#[derive(clap::Args)]
pub struct Args {
    /// Thaw only descendants of this process
    #[arg(long, value_name = "PID")]
    under: Option<u32>,
    /// Print JSON, as one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (mut thawed, mut failed) = (Vec::new(), Vec::new());
    for (frozen, outcome) in thaw_all(args.under) {
        let name = match frozen {
            Frozen::Cgroup(path) => path.display().to_string(),
            Frozen::Process(pid) => format!("process {pid}"),
        };
        match outcome {
            Ok(()) => thawed.push(name),
            Err(error) => {
                say(format_args!("cannot thaw {name}: {error}"));
                failed.push(name);
            }
        }
    }
    print(&match args.json {
        true => format!("{}\n", json!({ "thawed": thawed, "failed": failed })),
        false if thawed.is_empty() && failed.is_empty() => "nothing is frozen\n".into(),
        false => thawed.iter().map(|name| format!("thawed {}\n", printable(name))).collect(),
    })?;
    Ok(ExitCode::from(if failed.is_empty() { 0 } else { OWN_FAILURE }))
}

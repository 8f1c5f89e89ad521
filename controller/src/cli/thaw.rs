//! `lockstep thaw`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_agent::freezer::{Frozen, thaw_all};
use lockstep_text::terminal::{printable, say};
use serde_json::json;

use super::json::JsonFlag;
use crate::exit::OWN_FAILURE;

#[derive(clap::Args)]
pub struct Args {
    /// Thaw only descendants of this process
    #[arg(long, value_name = "PID")]
    under: Option<u32>,
    #[command(flatten)]
    json: JsonFlag,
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
    let text = || match thawed.is_empty() && failed.is_empty() {
        true => "nothing is frozen\n".into(),
        false => thawed.iter().map(|name| format!("thawed {}\n", printable(name))).collect(),
    };
    args.json.print(&json!({ "thawed": thawed, "failed": failed }), text)?;
    Ok(ExitCode::from(if failed.is_empty() { 0 } else { OWN_FAILURE }))
}

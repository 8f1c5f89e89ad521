//! `lockstep top`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_text::terminal::say;
use lockstep_text::units;

use super::json::JsonFlag;
use crate::client::Client;
use crate::top::{self, TopSource, TopView};

pub const EXAMPLES: &str = "\
Examples:
  lockstep top                   # all your jobs; Enter opens one, q quits
  lockstep top 42                # the ranks and calls of one job
  lockstep top | grep stalled    # one table, for scripts";

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print the figures once, as JSON")))]
pub struct Args {
    /// Begin with this job open
    job: Option<String>,
    /// The time between refreshes, from 100ms up; a bare number is milliseconds
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::slice)]
    interval: Duration,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut source = TopSource::new(args.client);
    let snapshot = source.fetch(args.job.as_deref())?;
    if let Some(name) = &args.job {
        ensure!(!snapshot.jobs.is_empty(), "you have no running job {name} with MPI ranks");
    }
    let can_draw = io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if can_draw && !args.json.is_set {
        let opened = args.job.and(snapshot.jobs.first()).map(|job| job.id.clone());
        top::watch(TopView::new(snapshot, opened), source, args.interval)?;
    } else {
        if let Some(warning) = snapshot.warning().filter(|_| !args.json.is_set) {
            say(warning);
        }
        args.json.print_indented(&snapshot.to_json(), || top::plain_table(&snapshot.jobs))?;
    }
    Ok(ExitCode::SUCCESS)
}

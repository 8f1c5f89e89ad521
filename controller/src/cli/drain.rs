//! `lockstep drain`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::Request;
use lockstep_place::hostlist;

use crate::client::Client;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes, such as n[1-4]
    #[arg(required = true, value_name = "NODES")]
    nodes: Vec<String>,
    /// Why, for `lockstep nodes`
    #[arg(long, default_value = "drained by an operator", value_name = "TEXT")]
    reason: String,
    /// Let them have jobs again
    #[arg(long, conflicts_with = "reason")]
    undo: bool,
    /// Forget them, once their agents have stopped for good; run it on the controller's machine
    #[arg(long, conflicts_with_all = ["reason", "undo"])]
    remove: bool,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let names = hostlist::expand(&args.nodes.join(","))?;
    args.client.request(match args.remove {
        true => Request::Remove(names),
        false => Request::Drain(names, (!args.undo).then(|| args.reason.clone())),
    })?;
    Ok(ExitCode::SUCCESS)
}

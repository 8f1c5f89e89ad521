//! `lockstep nodes` and `lockstep drain`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::{NodeInfo, NodeState, Reply, Request};
use lockstep_place::hostlist;
use lockstep_report::summary::figures::bytes;

use super::table;
use crate::client::{Client, unexpected};
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, as one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Args)]
pub struct DrainArgs {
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

pub fn list(args: &Args) -> Result<ExitCode> {
    let mut nodes = match args.client.request(Request::Nodes)? {
        Reply::Nodes(nodes) => nodes,
        other => return unexpected(&other),
    };
    nodes.sort_by(|a, b| hostlist::natural_order(&a.name, &b.name));
    print(&match args.json {
        true => format!("{}\n", serde_json::json!({ "nodes": nodes })),
        false => table::render(
            ["NODE", "STATE", "CORES", "MEMORY", "JOBS", "REASON"],
            nodes.iter().map(row),
        ),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn row(node: &NodeInfo) -> [String; 6] {
    let state = match (node.state, node.drained, node.busy_cores) {
        (NodeState::Down, ..) => "down",
        (NodeState::Unreachable, ..) => "unreachable",
        (_, true, 0) => "drained",
        (_, true, _) => "draining",
        (.., 0) => "idle",
        (.., busy) if busy < node.cores => "mixed",
        _ => "allocated",
    };
    let jobs: Vec<String> = node.jobs.iter().map(ToString::to_string).collect();
    [
        node.name.clone(),
        state.into(),
        format!("{}/{}", node.busy_cores, node.cores),
        format!("{} of {}", bytes(node.allocated_bytes), bytes(node.memory_bytes)),
        if jobs.is_empty() { "-".into() } else { jobs.join(",") },
        node.reason.clone().unwrap_or_default(),
    ]
}

pub fn drain(args: &DrainArgs) -> Result<ExitCode> {
    let names = hostlist::expand(&args.nodes.join(","))?;
    args.client.request(match args.remove {
        true => Request::Remove(names),
        false => Request::Drain(names, (!args.undo).then(|| args.reason.clone())),
    })?;
    Ok(ExitCode::SUCCESS)
}

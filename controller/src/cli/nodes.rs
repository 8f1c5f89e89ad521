//! `lockstep nodes`.

use std::process::ExitCode;

use anyhow::Result;
use lockstep_model::{NodeInfo, NodeState, Reply, Request};
use lockstep_place::hostlist;
use lockstep_text::figures::bytes;
use lockstep_text::table::{Column, Table};

use super::json::JsonFlag;
use crate::client::{Client, unexpected};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut nodes = match args.client.request(Request::Nodes)? {
        Reply::Nodes(nodes) => nodes,
        other => return unexpected(&other),
    };
    nodes.sort_by(|a, b| hostlist::natural_order(&a.name, &b.name));
    let columns = ["NODE", "STATE", "CORES", "MEMORY", "JOBS", "REASON"].map(Column::left);
    let table = || Table::new(columns, nodes.iter().map(row)).to_string();
    args.json.print(&serde_json::json!({ "nodes": nodes }), table)?;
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

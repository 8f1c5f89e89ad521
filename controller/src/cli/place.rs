//! `lockstep place`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use lockstep_place::hostlist::{self, compress};
use lockstep_place::{
    Algorithm, CommPattern, CommProfile, NodeId, NodeRequest, NodeUse, Occupancy, Strategy,
    Topology,
};
use lockstep_text::figures::plural;
use lockstep_text::terminal;

use super::json::JsonFlag;
use super::network::{NetworkArgs, algorithms, one_of, patterns};
use crate::output_file::{check_output, write_output};
use crate::placement::explanation::{self, PlacementExplanation, PlacementQuery};

pub const EXAMPLES: &str = "\
Examples:
  lockstep place --topology topology.conf -N 64 --comment 1:2
  lockstep place --topology topology.conf -N 64 --busy 'cn[01-40]' --comm 'cn[41-80]' --svg job.svg

It exits 1 if the job would have to wait.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    network: NetworkArgs,
    /// How many nodes the job needs
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// 0 for a compute job or 1 for a comm job, then perhaps :1 to :5 for its pattern
    #[arg(long, default_value = "1")]
    comment: CommProfile,
    /// The pattern by name, in place of the comment's
    #[arg(long, ignore_case = true, value_parser = patterns())]
    pattern: Option<CommPattern>,
    /// How to choose
    #[arg(long, default_value = "search", ignore_case = true, value_parser = algorithms())]
    algorithm: Algorithm,
    /// The strategy of search, which a controller would learn from its jobs
    #[arg(long, default_value = "packed", value_parser = one_of(Strategy::ALL, Strategy::name))]
    strategy: Strategy,
    /// Nodes that run compute jobs, or are down
    #[arg(long, value_name = "HOSTLIST")]
    busy: Vec<String>,
    /// Nodes that run comm jobs
    #[arg(long, value_name = "HOSTLIST")]
    comm: Vec<String>,
    /// Draw the job on the network, in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    json: JsonFlag,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(svg) = &args.svg {
        check_output(svg, &[&args.network.topology])?;
    }
    let topology = args.network.load()?;
    let mut cluster = Occupancy::idle(&topology);
    let most = cluster.largest_fit();
    ensure!(
        args.nodes <= most,
        "no job of over {} can ever run here",
        plural(most as usize, "node")
    );
    cluster.set(find(&topology, &args.busy).context("--busy")?, NodeUse::Busy);
    cluster.set(find(&topology, &args.comm).context("--comm")?, NodeUse::Communicating);

    let profile =
        CommProfile { pattern: args.pattern.unwrap_or(args.comment.pattern), ..args.comment };
    let request = NodeRequest { nodes: args.nodes, profile };
    let query = PlacementQuery { request, algorithm: args.algorithm, strategy: args.strategy };
    let Some(given) = query.allocate(&cluster) else {
        let free = cluster.largest_fit();
        terminal::say(format_args!(
            "the job must wait: at most {free} nodes are free under one switch"
        ));
        return Ok(ExitCode::FAILURE);
    };
    let explanation = PlacementExplanation::new(query, &cluster, &given);
    if let Some(svg) = &args.svg {
        write_output(svg, &explanation::draw(&cluster, &given, &explanation))?;
    }
    args.json.print_indented(&explanation, || explanation.text())?;
    Ok(ExitCode::SUCCESS)
}

/// The nodes that some host lists name.
fn find(topology: &Topology, lists: &[String]) -> Result<Vec<NodeId>> {
    let names = hostlist::expand(&lists.join(","))?;
    let unknown = compress(names.iter().filter(|name| topology.node(name).is_none()));
    if !unknown.is_empty() {
        bail!("the topology has no {unknown}");
    }
    Ok(names.iter().filter_map(|name| topology.node(name)).collect())
}

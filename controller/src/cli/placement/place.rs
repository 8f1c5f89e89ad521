//! `lockstep place`: allocates nodes once, and explains the choice.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use lockstep_place::hostlist::{self, compress};
use lockstep_place::{
    Algorithm, Allocation, Allocator, Class, NodeId, NodeState, Occupancy, Pattern, Profile,
    Request, Strategy, Topology,
};
use lockstep_report::summary::figures::plural;
use serde::Serialize;

use super::picture::{self, Paint};
use super::{BOLD, DIM, Network, SCHEMA, change, table};
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  lockstep place --topology topology.conf -N 64 --comment 1:2
  lockstep place --topology topology.conf -N 64 --busy 'cn[01-40]' --comm 'cn[41-80]' --svg job.svg

It exits 1 if the job would have to wait.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    network: Network,
    /// How many nodes the job needs
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// 0 for a compute job or 1 for a comm job, then perhaps :1 to :5 for its pattern
    #[arg(long, default_value = "1")]
    comment: Profile,
    /// The pattern by name, in place of the comment's
    #[arg(long, ignore_case = true, value_parser = super::patterns())]
    pattern: Option<Pattern>,
    /// How to choose
    #[arg(long, default_value = "search", ignore_case = true, value_parser = super::algorithms())]
    algorithm: Algorithm,
    /// The strategy of search, which a controller would learn from its jobs
    #[arg(long, default_value = "packed", value_parser = super::one_of(Strategy::ALL, Strategy::name))]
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
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// All that is said of a choice, in text or in JSON.
#[derive(Serialize)]
struct Explanation<'a> {
    schema: u32,
    algorithm: Algorithm,
    #[serde(flatten)]
    profile: Profile,
    cost: f64,
    hostlist: String,
    nodes: Vec<&'a str>,
    scope: &'a str,
    reason: &'a str,
    leaves: Vec<Leaf<'a>>,
    steps: Vec<Step<'a>>,
    alternatives: Vec<Alternative>,
}

#[derive(Serialize)]
struct Leaf<'a> {
    name: &'a str,
    hostlist: String,
    taken: u32,
    free: u32,
    comm: u32,
    size: u32,
}

#[derive(Serialize)]
struct Step<'a> {
    stride: u32,
    weight: f64,
    hops: f64,
    between: [&'a str; 2],
}

#[derive(Serialize)]
struct Alternative {
    algorithm: Algorithm,
    cost: f64,
    leaves: usize,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.svg.iter().try_for_each(|svg| super::check_output(svg, &[&args.network.topology]))?;
    let topology = args.network.load()?;
    let mut cluster = Occupancy::idle(&topology);
    let most = cluster.largest_fit();
    ensure!(
        args.nodes <= most,
        "no job of over {} can ever run here",
        plural(most as usize, "node")
    );
    cluster.set(find(&topology, &args.busy).context("--busy")?, NodeState::Busy);
    cluster.set(find(&topology, &args.comm).context("--comm")?, NodeState::Communicating);

    let Some(given) = args.allocate(&cluster, args.algorithm) else {
        let free = cluster.largest_fit();
        terminal::say(format_args!(
            "the job must wait: at most {free} nodes are free under one switch"
        ));
        return Ok(ExitCode::FAILURE);
    };
    let explanation = Explanation::new(args, &cluster, &given);
    if let Some(svg) = &args.svg {
        super::write_output(svg, &draw(&cluster, &given, &explanation))?;
    }
    if args.json {
        super::print_json(&explanation)?;
    } else {
        terminal::print(&explanation.text())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn profile(&self) -> Profile {
        Profile { pattern: self.pattern.unwrap_or(self.comment.pattern), ..self.comment }
    }

    fn allocate<'t>(
        &self,
        cluster: &Occupancy<'t>,
        algorithm: Algorithm,
    ) -> Option<Allocation<'t>> {
        let mut allocator = match algorithm {
            Algorithm::Search => Allocator::with_strategy(cluster.topology(), self.strategy),
            _ => Allocator::new(cluster.topology(), algorithm),
        };
        allocator.start(0, Request { nodes: self.nodes, profile: self.profile() }, cluster)
    }
}

fn find(topology: &Topology, lists: &[String]) -> Result<Vec<NodeId>> {
    let names = hostlist::expand(&lists.join(","))?;
    let unknown = compress(names.iter().filter(|name| topology.node(name).is_none()));
    if !unknown.is_empty() {
        bail!("the topology has no {unknown}");
    }
    Ok(names.iter().filter_map(|name| topology.node(name)).collect())
}

impl<'a> Explanation<'a> {
    fn new(args: &Args, cluster: &Occupancy<'a>, given: &'a Allocation) -> Self {
        let (topology, profile) = (cluster.topology(), args.profile());
        let name = |switch| topology.switch(switch).name.as_str();
        let taken: HashSet<&NodeId> = given.nodes.iter().collect();
        let leaves = given.layout.leaves().into_iter().map(|run| {
            let nodes = topology.switch(run.leaf).nodes.iter().filter(|node| taken.contains(node));
            Leaf {
                name: name(run.leaf),
                hostlist: compress(nodes.map(|&node| topology.name(node))),
                taken: run.nodes,
                free: cluster.load(run.leaf).free,
                comm: run.comm,
                size: run.size,
            }
        });
        let steps = given.layout.steps(profile.pattern).into_iter().map(|step| Step {
            stride: step.stride,
            weight: step.weight,
            hops: step.hops,
            between: [name(step.between.0), name(step.between.1)],
        });
        let alternatives = Algorithm::ALL.into_iter().filter_map(|algorithm| {
            let other = args.allocate(cluster, algorithm)?;
            Some(Alternative { algorithm, cost: other.cost, leaves: other.layout.leaves().len() })
        });
        Self {
            schema: SCHEMA,
            algorithm: args.algorithm,
            profile,
            cost: given.cost,
            hostlist: given.hostlist(topology),
            nodes: given.nodes.iter().map(|&node| topology.name(node)).collect(),
            scope: name(given.scope),
            reason: &given.reason,
            leaves: leaves.collect(),
            steps: steps.collect(),
            alternatives: alternatives.collect(),
        }
    }

    fn headline(&self) -> String {
        let class = if self.profile.class == Class::Comm { "comm" } else { "compute" };
        let (nodes, pattern) = (plural(self.nodes.len(), "node"), self.profile.pattern);
        format!(
            "{nodes} for a {class} job ({pattern}), by {}, at a cost of {:.2}",
            self.algorithm, self.cost
        )
    }

    fn text(&self) -> String {
        let leaves = self.leaves.iter().map(|leaf| {
            let (name, hosts) = (leaf.name.to_owned(), leaf.hostlist.clone());
            let comm = format!("{} of {}", leaf.comm, leaf.size);
            [name, hosts, leaf.taken.to_string(), leaf.free.to_string(), comm]
        });
        let steps = self.steps.iter().map(|step| {
            let pair = match step.between {
                [a, b] if a == b => format!("within {a}"),
                [a, b] => format!("{a} to {b}"),
            };
            let [hops, cost] = [step.hops, step.hops * step.weight].map(|it| format!("{it:.2}"));
            [step.stride.to_string(), pair, step.weight.to_string(), hops, cost]
        });
        let alternatives = self.alternatives.iter().map(|it| {
            let (cost, change) = (format!("{:.2}", it.cost), change(it.cost, self.cost));
            [it.algorithm.to_string(), it.leaves.to_string(), cost, change]
        });
        let mut parts = vec![
            format!("{BOLD}{}{BOLD:#}\n", self.headline()),
            format!(
                "  {DIM}Nodes{DIM:#}  {}\n  {DIM}Under{DIM:#}  {}\n  {DIM}Why{DIM:#}    {}\n",
                self.hostlist, self.scope, self.reason
            ),
            table(
                ["Leaf", "nodes", "taken", "were free", "comm after"],
                2,
                &Vec::from_iter(leaves),
            ),
        ];
        if !self.steps.is_empty() {
            parts.push(table(
                ["Stride", "worst pair", "weight", "hops", "cost"],
                2,
                &Vec::from_iter(steps),
            ));
            parts.push(table(
                ["Algorithm", "leaves", "cost", ""],
                1,
                &Vec::from_iter(alternatives),
            ));
        }
        parts.join("\n")
    }
}

fn draw(cluster: &Occupancy, given: &Allocation, explanation: &Explanation) -> String {
    let key @ [job, comm, busy, free] = [
        Paint { meaning: "this job", colour: "#1d63c4" },
        Paint { meaning: "comm jobs", colour: "#e8963a" },
        Paint { meaning: "busy", colour: "#7b8794" },
        Paint { meaning: "free", colour: "#e1e6ec" },
    ];
    let taken: HashSet<&NodeId> = given.nodes.iter().collect();
    let paint = |node| match cluster.state(node) {
        _ if taken.contains(&node) => job,
        NodeState::Communicating => comm,
        NodeState::Busy => busy,
        NodeState::Free => free,
    };
    picture::draw(cluster.topology(), (&explanation.headline(), explanation.reason), &key, &paint)
}

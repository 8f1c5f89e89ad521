//! Chooses nodes for one job, and explains the choice as text, JSON or a picture.

use std::collections::HashSet;

use lockstep_place::hostlist::compress;
use lockstep_place::{
    Algorithm, Allocator, CommClass, CommProfile, NodeAllocation, NodeId, NodeRequest, NodeUse,
    Occupancy, Strategy,
};
use lockstep_text::figures::plural;
use lockstep_text::table::Column;
use lockstep_text::terminal::{BOLD, DIM};
use serde::Serialize;

use super::format::{SCHEMA, change, table};
use super::picture::{self, Paint};

/// A job, and how its nodes are to be chosen.
#[derive(Clone, Copy)]
pub struct PlacementQuery {
    pub request: NodeRequest,
    pub algorithm: Algorithm,
    /// Used only by [`Algorithm::Search`].
    pub strategy: Strategy,
    /// Whether Slurm will number the ranks, which it does in the order of the names.
    pub is_in_name_order: bool,
}

impl PlacementQuery {
    /// `None` if the job would have to wait.
    pub fn allocate<'t>(self, cluster: &Occupancy<'t>) -> Option<NodeAllocation<'t>> {
        let mut allocator = match self.algorithm {
            Algorithm::Search => Allocator::with_strategy(cluster.topology(), self.strategy),
            algorithm => Allocator::new(cluster.topology(), algorithm),
        };
        let (given, profile) = (allocator.start(0, self.request, cluster)?, self.request.profile);
        if !self.is_in_name_order {
            return Some(given);
        }
        // What `search` gains by the order is lost, so another choice can be cheaper.
        let has_rivals = self.algorithm == Algorithm::Search && profile.class == CommClass::Comm;
        let rivals = [Algorithm::Adaptive, Algorithm::Default].into_iter().filter(|_| has_rivals);
        let rivals = rivals.filter_map(|algorithm| Self { algorithm, ..self }.allocate(cluster));
        let own = given.in_name_order(cluster, profile);
        [own].into_iter().chain(rivals).min_by(|a, b| a.cost.total_cmp(&b.cost))
    }
}

/// The chosen nodes, their cost step by step, and the other algorithms' costs.
#[derive(Serialize)]
pub struct PlacementExplanation<'a> {
    schema: u32,
    algorithm: Algorithm,
    #[serde(flatten)]
    profile: CommProfile,
    cost: f64,
    hostlist: String,
    nodes: Vec<&'a str>,
    scope: &'a str,
    reason: &'a str,
    leaves: Vec<LeafRow<'a>>,
    steps: Vec<StepRow<'a>>,
    alternatives: Vec<AlgorithmRow>,
}

#[derive(Serialize)]
struct LeafRow<'a> {
    name: &'a str,
    hostlist: String,
    taken: u32,
    free: u32,
    comm: u32,
    size: u32,
}

#[derive(Serialize)]
struct StepRow<'a> {
    stride: u32,
    weight: f64,
    hops: f64,
    between: [&'a str; 2],
}

#[derive(Serialize)]
struct AlgorithmRow {
    algorithm: Algorithm,
    cost: f64,
    leaves: usize,
}

impl<'a> PlacementExplanation<'a> {
    pub fn new(query: PlacementQuery, cluster: &Occupancy<'a>, given: &'a NodeAllocation) -> Self {
        let (topology, profile) = (cluster.topology(), query.request.profile);
        let name = |switch| topology.switch(switch).name.as_str();
        let taken: HashSet<&NodeId> = given.nodes.iter().collect();
        let leaves = given.layout.leaves().into_iter().map(|run| {
            let nodes = topology.switch(run.leaf).nodes.iter().filter(|node| taken.contains(node));
            LeafRow {
                name: name(run.leaf),
                hostlist: compress(nodes.map(|&node| topology.name(node))),
                taken: run.nodes,
                free: cluster.load(run.leaf).free,
                comm: run.comm,
                size: run.size,
            }
        });
        let steps = given.layout.steps(profile.pattern).into_iter().map(|step| StepRow {
            stride: step.stride,
            weight: step.weight,
            hops: step.hops,
            between: [name(step.between.0), name(step.between.1)],
        });
        let alternatives = Algorithm::ALL.into_iter().filter_map(|algorithm| {
            let other = PlacementQuery { algorithm, ..query }.allocate(cluster)?;
            Some(AlgorithmRow { algorithm, cost: other.cost, leaves: other.layout.leaves().len() })
        });
        Self {
            schema: SCHEMA,
            algorithm: given.algorithm,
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

    /// What the job would cost by Slurm's own rule.
    pub fn default_cost(&self) -> f64 {
        let row = self.alternatives.iter().find(|it| it.algorithm == Algorithm::Default);
        row.map_or(self.cost, |it| it.cost)
    }

    pub fn headline(&self) -> String {
        let class = if self.profile.class == CommClass::Comm { "comm" } else { "compute" };
        let (nodes, pattern) = (plural(self.nodes.len(), "node"), self.profile.pattern);
        format!(
            "{nodes} for a {class} job ({pattern}), by {}, at a cost of {:.2}",
            self.algorithm, self.cost
        )
    }

    pub fn text(&self) -> String {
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
        let (left, right) = (Column::left, Column::right);
        let mut parts = vec![
            format!("{BOLD}{}{BOLD:#}\n", self.headline()),
            format!(
                "  {DIM}Nodes{DIM:#}  {}\n  {DIM}Under{DIM:#}  {}\n  {DIM}Why{DIM:#}    {}\n",
                self.hostlist, self.scope, self.reason
            ),
            table(
                [
                    left("Leaf"),
                    left("nodes"),
                    right("taken"),
                    right("were free"),
                    right("comm after"),
                ],
                leaves,
            ),
        ];
        if !self.steps.is_empty() {
            parts.extend([
                table(
                    [
                        left("Stride"),
                        left("worst pair"),
                        right("weight"),
                        right("hops"),
                        right("cost"),
                    ],
                    steps,
                ),
                table([left("Algorithm"), right("leaves"), right("cost"), right("")], alternatives),
            ]);
        }
        parts.join("\n")
    }
}

/// Draws the network as SVG, with the job's nodes on it.
pub fn draw(
    cluster: &Occupancy,
    given: &NodeAllocation,
    explanation: &PlacementExplanation,
) -> String {
    let key @ [job, comm, busy, free] = [
        Paint { meaning: "this job", colour: "#1d63c4" },
        Paint { meaning: "comm jobs", colour: "#e8963a" },
        Paint { meaning: "busy", colour: "#7b8794" },
        Paint { meaning: "free", colour: "#e1e6ec" },
    ];
    let taken: HashSet<&NodeId> = given.nodes.iter().collect();
    let paint = |node| match cluster.state(node) {
        _ if taken.contains(&node) => job,
        NodeUse::Communicating => comm,
        NodeUse::Busy => busy,
        NodeUse::Free => free,
    };
    picture::draw(cluster.topology(), (&explanation.headline(), explanation.reason), &key, &paint)
}

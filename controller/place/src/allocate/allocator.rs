//! Runs the chosen algorithm for one job after another.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::allocation::NodeAllocation;
use super::reference;
use super::request::{LeafChoice, NodeRequest};
use super::search::{Strategy, Trials};
use crate::cost::{Fabric, LeafLayout};
use crate::occupancy::Occupancy;
use crate::topology::Topology;

/// A way to choose nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    /// Slurm's best fit: the leaves with the fewest free nodes first.
    Default,
    /// The least contended leaves first.
    Greedy,
    /// Halves the job until its parts fit on the emptiest leaves.
    Balanced,
    /// The better of greedy and balanced.
    Adaptive,
    /// Tries many layouts aligned to powers of two, and scores each by its own cost plus the harm
    /// to later jobs.
    Search,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 5] =
        [Self::Default, Self::Greedy, Self::Balanced, Self::Adaptive, Self::Search];

    /// The algorithm's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Greedy => "greedy",
            Self::Balanced => "balanced",
            Self::Adaptive => "adaptive",
            Self::Search => "search",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Chooses nodes for one job after another. The `search` algorithm learns from the jobs that start
/// and end, so an allocator must stay with one topology.
///
/// ```
/// use lockstep_place::{Algorithm, Allocator, NodeRequest, Occupancy, Topology};
///
/// let topology = Topology::parse(
///     "SwitchName=a Nodes=n[1-6]\nSwitchName=b Nodes=n[7-12]\nSwitchName=top Switches=a,b",
/// )?;
/// let request = NodeRequest { nodes: 8, profile: "1:1".parse()? };
/// let mut allocator = Allocator::new(&topology, Algorithm::Search);
/// let given = allocator.start(1, request, &Occupancy::idle(&topology)).unwrap();
/// assert_eq!(given.hostlist(&topology), "n[1-4,7-10]");
/// allocator.end(1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Allocator {
    algorithm: Algorithm,
    trials: Trials,
    /// If set, `search` always uses this strategy and runs no trials.
    fixed: Option<Strategy>,
}

impl Allocator {
    /// An allocator that has seen no job.
    pub fn new(topology: &Topology, algorithm: Algorithm) -> Self {
        let trials = Trials::new(Occupancy::idle(topology).counts());
        Self { algorithm, trials, fixed: None }
    }

    /// A `search` allocator that always uses `strategy`, for callers with no job history to learn
    /// from.
    pub fn with_strategy(topology: &Topology, strategy: Strategy) -> Self {
        Self { fixed: Some(strategy), ..Self::new(topology, Algorithm::Search) }
    }

    /// Chooses nodes for a job that starts now, which the caller then marks in `cluster`. `None`
    /// means that the job must wait, or asked for no nodes.
    pub fn start<'t>(
        &mut self,
        job: u64,
        request: NodeRequest,
        cluster: &Occupancy<'t>,
    ) -> Option<NodeAllocation<'t>> {
        let reference = reference::SwitchScope::find(cluster.counts(), request)?;
        let LeafChoice { takes, scope, reason } = match self.algorithm {
            Algorithm::Default => reference.best_fit(),
            Algorithm::Greedy => reference.greedy(),
            Algorithm::Balanced => reference.balanced(),
            Algorithm::Adaptive => reference.adaptive(),
            Algorithm::Search => match self.fixed {
                Some(strategy) => strategy.choose(&reference),
                None => self.trials.start(job, &reference),
            },
        };
        let (mut free, mut nodes) = (BTreeMap::new(), Vec::new());
        for (leaf, count) in takes {
            nodes.extend(
                free.entry(leaf).or_insert_with(|| cluster.free_on(leaf)).take(count as usize),
            );
        }
        let (algorithm, profile) = (self.algorithm, request.profile);
        if algorithm == Algorithm::Default {
            // Slurm numbers the ranks in the order of the nodes' names.
            nodes.sort_unstable();
        }
        let layout = LeafLayout::of(cluster, &nodes, profile.class);
        let cost = layout.cost(profile.pattern, Fabric::FatTree);
        Some(NodeAllocation { nodes, layout, cost, scope, algorithm, reason })
    }

    /// Records that a job has ended. A job that never started is ignored.
    pub fn end(&mut self, job: u64) {
        self.trials.end(job);
    }
}

//! The effective hops of a job, by the model of Mishra, Agrawal and Malakar (ICPP Workshops 2020).
//!
//! A step of a pattern costs as much as its worst pair of ranks. All ranks on one leaf have the
//! same distances, so the cost is computed over runs of consecutive ranks on a leaf.

use crate::occupancy::{LeafCounts, Occupancy};
use crate::profile::{CommClass, CommPattern};
use crate::topology::{NodeId, SwitchId, Topology};

/// Costs that differ by no more than this are equal.
pub(crate) const TOLERANCE: f64 = 1e-9;

/// How much contention the links above the leaves add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// The upper links add half as much as a leaf. Every allocation decision assumes this.
    FatTree,
    /// The upper links add as much as a leaf.
    PlainTree,
}

/// Consecutive ranks on one leaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeafRun {
    /// The leaf.
    pub leaf: SwitchId,
    /// The number of ranks, with one rank on each node.
    pub nodes: u32,
    /// The leaf's communicating nodes, once the job has started.
    pub comm: u32,
    /// The number of nodes on the leaf.
    pub size: u32,
}

impl LeafRun {
    /// The run of a job that takes `nodes` nodes of `leaf` in all.
    pub(crate) fn new(before: LeafCounts, leaf: SwitchId, nodes: u32, class: CommClass) -> Self {
        let load = before.load(leaf);
        let own = if class == CommClass::Comm { nodes } else { 0 };
        Self { leaf, nodes, comm: load.comm + own, size: load.size }
    }

    /// The share of the leaf's nodes that communicate.
    pub fn contention(&self) -> f64 {
        f64::from(self.comm) / f64::from(self.size)
    }
}

/// One step of a pattern, at its worst pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PatternStep {
    /// How far apart the ranks of a pair are.
    pub stride: u32,
    /// The relative size of the step's messages.
    pub weight: f64,
    /// The effective hops of the step's worst pair.
    pub hops: f64,
    /// The leaves of the worst pair.
    pub between: (SwitchId, SwitchId),
}

/// A job's ranks, by leaf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeafLayout<'t> {
    topology: &'t Topology,
    runs: Vec<LeafRun>,
}

impl<'t> LeafLayout<'t> {
    /// Rank `r` on `nodes[r]`, in a cluster as it is `before` the job starts.
    pub fn of(before: &Occupancy<'t>, nodes: &[NodeId], class: CommClass) -> Self {
        let topology = before.topology();
        let leaves: Vec<SwitchId> = nodes.iter().map(|&node| topology.leaf_of(node)).collect();
        let mut taken = vec![0; topology.switches().len()];
        for leaf in &leaves {
            taken[leaf.index()] += 1;
        }
        let runs = leaves.chunk_by(|a, b| a == b).map(|run| LeafRun {
            nodes: run.len() as u32,
            ..LeafRun::new(before.counts(), run[0], taken[run[0].index()], class)
        });
        Self { topology, runs: runs.collect() }
    }

    /// One run for each leaf, in the order in which the ranks reach them.
    pub fn leaves(&self) -> Vec<LeafRun> {
        let mut places = vec![None; self.topology.switches().len()];
        let mut leaves = Vec::new();
        for run in &self.runs {
            let place = *places[run.leaf.index()].get_or_insert_with(|| {
                leaves.push(LeafRun { nodes: 0, ..*run });
                leaves.len() - 1
            });
            leaves[place].nodes += run.nodes;
        }
        leaves
    }

    /// The sum over the pattern's steps of weight times hops.
    pub fn cost(&self, pattern: CommPattern, fabric: Fabric) -> f64 {
        Model { topology: self.topology, runs: &self.runs, fabric }.cost(pattern)
    }

    /// The steps whose costs make up [`Self::cost`] on a fat tree.
    pub fn steps(&self, pattern: CommPattern) -> Vec<PatternStep> {
        steps(self.topology, &self.runs, pattern).collect()
    }
}

/// The cost of `runs` on a fat tree.
pub(crate) fn cost(topology: &Topology, runs: &[LeafRun], pattern: CommPattern) -> f64 {
    Model { topology, runs, fabric: Fabric::FatTree }.cost(pattern)
}

/// The steps of `runs` on a fat tree, computed lazily.
pub(crate) fn steps<'a>(
    topology: &'a Topology,
    runs: &'a [LeafRun],
    pattern: CommPattern,
) -> impl Iterator<Item = PatternStep> {
    Model { topology, runs, fabric: Fabric::FatTree }.steps(pattern)
}

/// `start` plus the cost of `steps`, or `None` as soon as the sum reaches `bound`.
pub(crate) fn sum_below(
    bound: f64,
    start: f64,
    mut steps: impl Iterator<Item = PatternStep>,
) -> Option<f64> {
    let below = |sum: f64| (sum < bound).then_some(sum);
    steps.try_fold(below(start)?, |sum, step| below(sum + step.weight * step.hops))
}

/// Which ranks `i` send to `i + stride` in a step.
#[derive(Clone, Copy, PartialEq)]
enum Senders {
    /// The ranks with the stride's bit clear.
    LowerHalves,
    /// The multiples of twice the stride.
    Multiples,
    /// The ranks below the stride.
    First,
    /// Every rank, with the last sending to the first.
    Around,
}

impl Senders {
    /// Whether one of the ranks `from..to` sends.
    fn any_in(self, from: u32, to: u32, stride: u32) -> bool {
        let next_block = (from | (2 * stride - 1)) + 1;
        match self {
            Self::LowerHalves => from & stride == 0 || next_block < to,
            Self::Multiples => from & (2 * stride - 1) == 0 || next_block < to,
            Self::First => from < stride,
            Self::Around => true,
        }
    }
}

#[derive(Clone, Copy)]
struct Model<'a> {
    topology: &'a Topology,
    runs: &'a [LeafRun],
    fabric: Fabric,
}

impl Model<'_> {
    fn cost(self, pattern: CommPattern) -> f64 {
        self.steps(pattern).fold(0.0, |sum, step| sum + step.weight * step.hops)
    }

    fn steps(self, pattern: CommPattern) -> impl Iterator<Item = PatternStep> {
        let ranks: u32 = self.runs.iter().map(|run| run.nodes).sum();
        let parts: &[(Senders, f64)] = match pattern {
            CommPattern::Rhvd => &[(Senders::LowerHalves, 1.0)],
            CommPattern::Rd => &[(Senders::Multiples, 1.0)],
            CommPattern::Binomial => &[(Senders::First, 1.0)],
            CommPattern::Ring => &[(Senders::Around, 1.0)],
            CommPattern::Cmc2d => &[(Senders::First, 0.7), (Senders::Multiples, 0.3)],
        };
        parts.iter().flat_map(move |&(senders, share)| {
            let strides = (0..if senders == Senders::Around { 1 } else { 31 }).map(|bit| 1 << bit);
            strides.take_while(move |&stride| stride < ranks).map(move |stride| {
                let size = match senders {
                    Senders::LowerHalves => ranks.next_power_of_two() / (2 * stride),
                    Senders::Around => ranks - 1,
                    Senders::Multiples | Senders::First => 1,
                };
                let (hops, between) = self.worst_pair(senders, stride);
                PatternStep { stride, weight: share * f64::from(size), hops, between }
            })
        })
    }

    /// Finds a step's worst pair. Two cursors walk the runs, `stride` ranks apart, and each pair of
    /// runs that they are in together is costed.
    fn worst_pair(self, senders: Senders, stride: u32) -> (f64, (SwitchId, SwitchId)) {
        let runs = self.runs;
        let mut worst = (0.0, (runs[0].leaf, runs[0].leaf));
        let mut consider = |a: &LeafRun, b: &LeafRun| {
            let hops = self.hops(a, b);
            if hops > worst.0 {
                worst = (hops, (a.leaf, b.leaf));
            }
        };
        let (mut sender, mut sender_end, mut from) = (0, runs[0].nodes, 0);
        let mut receiver_end = 0;
        for receiver in runs {
            receiver_end += receiver.nodes;
            while from + stride < receiver_end {
                if from == sender_end {
                    sender += 1;
                    sender_end += runs[sender].nodes;
                }
                let to = sender_end.min(receiver_end - stride);
                if senders.any_in(from, to, stride) {
                    consider(&runs[sender], receiver);
                }
                from = to;
            }
            if senders == Senders::First && from >= stride {
                break;
            }
        }
        if senders == Senders::Around {
            consider(&runs[runs.len() - 1], &runs[0]);
        }
        worst
    }

    fn hops(self, a: &LeafRun, b: &LeafRun) -> f64 {
        if a.leaf == b.leaf {
            return 2.0 * (1.0 + a.contention());
        }
        let above = match self.fabric {
            Fabric::FatTree => 0.5,
            Fabric::PlainTree => 1.0,
        };
        let shared = f64::from(a.comm + b.comm) / f64::from(a.size + b.size);
        let distance = self.topology.leaf_distance(a.leaf, b.leaf).map_or(f64::INFINITY, f64::from);
        distance * (1.0 + a.contention() + b.contention() + above * shared)
    }
}

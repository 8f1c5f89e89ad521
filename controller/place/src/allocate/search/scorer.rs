//! Scores a layout: its own cost, plus the harm that it does to later jobs.

use crate::allocate::request::NodeRequest;
use crate::cost::{self, LeafRun};
use crate::occupancy::{LeafCounts, Load};
use crate::profile::CommPattern;
use crate::topology::SwitchId;

/// The weight of a later job's cost relative to this job's. It is below 1 because the later job may
/// never come.
const LATER_JOB_WEIGHT: f64 = 0.5;

#[derive(Clone, Copy)]
pub(super) struct Scorer<'a> {
    pub cluster: LeafCounts<'a>,
    pub request: NodeRequest,
    /// Turns harm, which is in hops times nodes, into the units of the pattern's cost.
    harm_weight: f64,
}

impl<'a> Scorer<'a> {
    pub fn new(cluster: LeafCounts<'a>, request: NodeRequest) -> Self {
        let nodes = f64::from(request.nodes);
        let weight_per_node = match request.profile.pattern {
            CommPattern::Rhvd | CommPattern::Ring => 1.0,
            CommPattern::Rd | CommPattern::Binomial | CommPattern::Cmc2d => {
                f64::from(request.nodes.next_power_of_two().ilog2().max(1)) / nodes
            }
        };
        Self { cluster, request, harm_weight: LATER_JOB_WEIGHT * weight_per_node }
    }

    pub fn run(&self, leaf: SwitchId, nodes: u32) -> LeafRun {
        LeafRun::new(self.cluster, leaf, nodes, self.request.profile.class)
    }

    /// How much a run raises the [`price`] of its leaf's remaining free nodes. It is lowest for a
    /// run that uses up a small remainder.
    pub fn harm(&self, run: &LeafRun) -> f64 {
        let before = self.cluster.load(run.leaf);
        price(Load { free: before.free - run.nodes, comm: run.comm, ..before }) - price(before)
    }

    /// The layout's score, or `None` if it reaches `bound`. Most layouts reach it within a few
    /// steps, which ends the calculation early.
    pub fn score_below(&self, bound: f64, runs: &[LeafRun]) -> Option<f64> {
        let harm = self.harm_weight * runs.iter().map(|run| self.harm(run)).sum::<f64>();
        let steps = cost::steps(self.cluster.topology, runs, self.request.profile.pattern);
        cost::sum_below(bound, harm, steps)
    }
}

/// Estimates what later RHVD jobs would pay for a leaf's free nodes, taken in pieces that are
/// powers of two. Of each piece's traffic, one node's worth leaves the leaf and the rest stays on
/// it.
fn price(load: Load) -> f64 {
    let contention = f64::from(load.comm + load.free) / f64::from(load.size);
    let (within, across) = (2.0 * (1.0 + contention), 4.0 * (1.0 + 2.5 * contention));
    f64::from(load.free) * within + f64::from(load.free.count_ones()) * (across - within)
}

//! Looks for a cheaper order of a job's leaves. The order has no effect on other jobs.

use crate::cost::{self, LeafRun, TOLERANCE};
use crate::profile::CommPattern;
use crate::topology::Topology;

/// Bounds the work for one job: about this many runs are costed, over all orders tried.
const EFFORT: usize = 4000;

/// Moves the leaves of each step's worst pair while that lowers the cost. Returns the saving.
pub(super) fn improve(topology: &Topology, runs: &mut Vec<LeafRun>, pattern: CommPattern) -> f64 {
    let first = cost::cost(topology, runs, pattern);
    let count = runs.len();
    if count < 2 {
        return 0.0;
    }
    // Any fixed seed will do: the same input must give the same answer.
    let mut random = fastrand::Rng::with_seed(0);
    let (mut cost, mut worst_runs) = (first, worst_runs_of(topology, runs, pattern));
    let mut trial = Vec::new();
    for _ in 0..(EFFORT / count).min(2 * count * count) {
        let (from, to) = (worst_runs[random.usize(..worst_runs.len())], random.usize(..count));
        trial.clone_from(runs);
        if random.bool() {
            trial.swap(from, to);
        } else {
            let moved = trial.remove(from);
            trial.insert(to, moved);
        }
        let steps = cost::steps(topology, &trial, pattern);
        if let Some(lower) = cost::sum_below(cost - TOLERANCE, 0.0, steps) {
            cost = lower;
            std::mem::swap(runs, &mut trial);
            worst_runs = worst_runs_of(topology, runs, pattern);
        }
    }
    first - cost
}

/// The indices of the runs that belong to some step's worst pair.
fn worst_runs_of(topology: &Topology, runs: &[LeafRun], pattern: CommPattern) -> Vec<usize> {
    let leaves = cost::steps(topology, runs, pattern).flat_map(|step| <[_; 2]>::from(step.between));
    leaves.filter_map(|leaf| runs.iter().position(|run| run.leaf == leaf)).collect()
}

//! Looks for a cheaper order of a job's ranks. The order has no effect on other jobs.

use std::cmp::Reverse;
use std::iter::repeat_n;

use crate::cost::{self, LeafRun, TOLERANCE};
use crate::profile::CommPattern;
use crate::topology::Topology;

/// Bounds the work for one job: about this many runs are costed, over all orders tried.
const EFFORT: usize = 4000;
/// How many of the job's largest leaves may be its centre.
const CENTRES: usize = 64;

/// Moves the leaves of each step's worst pair while that lowers the cost.
pub(super) fn improve(topology: &Topology, runs: &mut Vec<LeafRun>, pattern: CommPattern) {
    let (first, count) = (cost::cost(topology, runs, pattern), runs.len());
    if count < 2 {
        return;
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
}

/// The indices of the runs that belong to some step's worst pair.
fn worst_runs_of(topology: &Topology, runs: &[LeafRun], pattern: CommPattern) -> Vec<usize> {
    let leaves = cost::steps(topology, runs, pattern).flat_map(|step| <[_; 2]>::from(step.between));
    leaves.filter_map(|leaf| runs.iter().position(|run| run.leaf == leaf)).collect()
}

/// The cheapest of `runs` and of orders that are built around one leaf, with its cost.
///
/// The late steps of a reduction tree use only the ranks with many trailing zeros, and the early steps
/// of a binomial tree only the first ranks. Those can all be near one leaf, whatever each leaf gives.
pub(super) fn centred(
    topology: &Topology,
    runs: &[LeafRun],
    pattern: CommPattern,
) -> (f64, Vec<LeafRun>) {
    if pattern == CommPattern::Rhvd {
        return (cost::cost(topology, runs, pattern), runs.to_vec());
    }
    let distance = |a: &LeafRun, b: &LeafRun| topology.leaf_distance(a.leaf, b.leaf).unwrap_or(0);
    let remoteness =
        |a: &&LeafRun| runs.iter().map(|b| u64::from(b.nodes * distance(a, b))).sum::<u64>();
    let mut orders = vec![runs.to_vec()];
    let mut largest = Vec::from_iter(runs);
    largest.sort_by_key(|it| (Reverse(it.nodes), it.comm));
    let nearest = largest.iter().copied().take(CENTRES).min_by_key(remoteness);
    for centre in [largest[0]].into_iter().chain(nearest) {
        let mut near = runs.to_vec();
        near.sort_by(|a, b| {
            distance(centre, a)
                .cmp(&distance(centre, b))
                .then(a.contention().total_cmp(&b.contention()))
        });
        let singles =
            near.iter().flat_map(|&it| repeat_n(LeafRun { nodes: 1, ..it }, it.nodes as usize));
        let mut interleaved = Vec::from_iter(singles);
        let mut ranks = Vec::from_iter(0..interleaved.len());
        ranks.sort_by_key(|rank| Reverse(rank.trailing_zeros()));
        for (rank, node) in ranks.into_iter().zip(interleaved.clone()) {
            interleaved[rank] = node;
        }
        orders.extend([near, interleaved]);
    }
    let costed = orders.into_iter().map(|it| (cost::cost(topology, &it, pattern), it));
    costed.reduce(|best, it| if it.0 < best.0 - TOLERANCE { it } else { best }).unwrap_or_default()
}

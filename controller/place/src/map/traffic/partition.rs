//! Assigns the vertices of a graph to the slots of a machine, by recursive partitioning from the
//! top of its hierarchy down.
//!
//! A machine is a row of slots, with a *gap* (a distance) between neighbours. Its widest gaps
//! divide it into groups that are all equally far apart, and each group is partitioned in the same
//! way.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::bisect::bisect;
use super::cut::Cut;
use super::graph::TrafficGraph;

/// Bounds the time: a graph's `bulk` times the retries at each bisection stays under this.
const EFFORT: usize = 300_000;
const MAX_RETRIES: usize = 24;

/// The vertex for each slot. `gaps` has one entry fewer than the graph has vertices.
pub fn assign(graph: &TrafficGraph, gaps: &[u32]) -> Vec<u32> {
    let retries = (EFFORT / graph.bulk()).min(MAX_RETRIES);
    let mut partitioner =
        Partitioner { retries, rng: Rng::with_seed(1), numbers: vec![None; graph.len()] };
    // Renumber breadth first, so that neighbours are close in memory and caches work better.
    let mut order = graph.breadth_first(0).0;
    partitioner.within(graph, &mut order, |partitioner, graph| partitioner.assign(graph, gaps));
    order
}

struct Partitioner {
    retries: usize,
    rng: Rng,
    /// Scratch space: each vertex's number in the subgraph being built. All `None` between uses.
    numbers: Vec<Option<u32>>,
}

impl Partitioner {
    fn subgraph(&mut self, graph: &TrafficGraph, vertices: &[u32]) -> TrafficGraph {
        for (new, &old) in (0..).zip(vertices) {
            self.numbers[old as usize] = Some(new);
        }
        let subgraph = graph.induced(vertices, |old| self.numbers[old as usize]);
        for &old in vertices {
            self.numbers[old as usize] = None;
        }
        subgraph
    }

    /// Reorders `vertices` by calling `order` on the subgraph that they induce.
    fn within(
        &mut self,
        graph: &TrafficGraph,
        vertices: &mut [u32],
        order: impl FnOnce(&mut Self, &TrafficGraph) -> Vec<u32>,
    ) {
        let subgraph = self.subgraph(graph, vertices);
        let ordered: Vec<u32> =
            order(self, &subgraph).iter().map(|&at| vertices[at as usize]).collect();
        vertices.copy_from_slice(&ordered);
    }

    fn assign(&mut self, graph: &TrafficGraph, gaps: &[u32]) -> Vec<u32> {
        let widest = gaps.iter().copied().max().unwrap_or(0);
        let groups: Vec<&[u32]> = gaps.split(|&gap| gap == widest).collect();
        if groups.len() == graph.len() {
            return graph.vertices().collect();
        }
        let sizes: Vec<usize> = groups.iter().map(|gaps| gaps.len() + 1).collect();
        let mut order = self.divide(graph, &sizes).into_iter();
        let mut parts: Vec<Vec<u32>> =
            sizes.iter().map(|&size| order.by_ref().take(size).collect()).collect();
        if parts.len() > 2 && self.retries > 0 {
            self.refine_pairs(graph, &mut parts);
        }
        for (part, gaps) in parts.iter_mut().zip(groups) {
            self.within(graph, part, |partitioner, graph| partitioner.assign(graph, gaps));
        }
        parts.concat()
    }

    /// Orders the vertices so that consecutive groups of these sizes have little weight between
    /// them.
    fn divide(&mut self, graph: &TrafficGraph, sizes: &[usize]) -> Vec<u32> {
        let (first, second) = sizes.split_at(first_share(sizes.len()));
        let wanted = first.iter().sum();
        let sides = bisect(graph, wanted, self.retries, &mut self.rng);
        let halves: (Vec<u32>, Vec<u32>) = graph.vertices().partition(|&it| sides[it as usize]);
        let mut halves = [halves.0, halves.1];
        for (half, sizes) in halves.iter_mut().zip([first, second]) {
            if sizes.len() > 1 {
                self.within(graph, half, |partitioner, graph| partitioner.divide(graph, sizes));
            }
        }
        halves.concat()
    }

    /// Refines the cut between each pair of connected parts. Recursive bisection never compares
    /// parts from different halves, so they may gain by swapping vertices.
    fn refine_pairs(&mut self, graph: &TrafficGraph, parts: &mut [Vec<u32>]) {
        let mut budget = 4 * self.retries * graph.bulk();
        loop {
            let mut has_gained = false;
            for (a, b) in neighbours(graph, parts) {
                let both = [parts[a].as_slice(), &parts[b]].concat();
                let work = both.iter().map(|&vertex| 1 + graph.links(vertex).len()).sum();
                let Some(left) = budget.checked_sub(work) else { return };
                budget = left;
                let (pair, wanted) = (self.subgraph(graph, &both), parts[a].len());
                let cut = Cut::new(&pair, (0..both.len()).map(|at| at < wanted).collect(), wanted);
                let (before, cut) = (cut.score(), cut.refined());
                if cut.score() < before {
                    has_gained = true;
                    let mut sides = cut.into_sides().into_iter();
                    (parts[a], parts[b]) = both.iter().partition(|_| sides.next() == Some(true));
                }
            }
            if !has_gained {
                return;
            }
        }
    }
}

/// How many of `parts` go to the first side of a bisection. A grid of processes divides along the
/// factors of their number, so 27 becomes 9 and 18, and not 13 and 14.
fn first_share(parts: usize) -> usize {
    let factor = [2, 3, 5, 7].into_iter().find(|&factor| parts.is_multiple_of(factor));
    factor.map_or(parts / 2, |factor| parts / factor * (factor / 2))
}

/// The pairs of parts with an edge between them.
fn neighbours(graph: &TrafficGraph, parts: &[Vec<u32>]) -> BTreeSet<(usize, usize)> {
    let mut owners = vec![0; graph.len()];
    for (owner, part) in parts.iter().enumerate() {
        for &vertex in part {
            owners[vertex as usize] = owner;
        }
    }
    let ends =
        graph.vertices().flat_map(|from| graph.links(from).iter().map(move |it| (from, it.to)));
    ends.map(|(a, b)| (owners[a as usize], owners[b as usize])).filter(|(a, b)| a < b).collect()
}

//! Splits a graph into two parts of exact sizes, with little weight between them.
//!
//! Two methods compete. The multilevel one (Hendrickson and Leland, 1995) suits any graph. The
//! other finds the flat cuts of grids, which the first tends to miss by a few steps.

use std::cmp::min_by_key;

use fastrand::Rng;

use super::cut::Cut;
use super::graph::TrafficGraph;

/// A graph with at most this many vertices is split without further coarsening.
const COARSEST: u32 = 24;

/// Splits the graph so that the first part has `wanted` ranks. Returns, for each vertex, whether it
/// is in that part.
///
/// After one multilevel split, each of the `retries` tries both methods.
pub fn bisect(graph: &TrafficGraph, wanted: usize, retries: usize, rng: &mut Rng) -> Vec<bool> {
    let mut best = multilevel(graph, wanted, rng);
    for _ in 0..retries {
        for method in [flat, multilevel] {
            best = min_by_key(best, method(graph, wanted, rng), Cut::score);
        }
    }
    best.into_sides()
}

/// Coarsens the graph, splits the coarse graph, and refines that split on the original.
fn multilevel<'a>(graph: &'a TrafficGraph, wanted: usize, rng: &mut Rng) -> Cut<'a> {
    if graph.len() > COARSEST as usize {
        let pairs = heavy_pairs(graph, rng);
        if pairs.len() * 10 < graph.len() * 9 {
            let (coarse, parents) = graph.contracted(&pairs);
            let sides = multilevel(&coarse, wanted, rng).into_sides();
            let sides = parents.iter().map(|&parent| sides[parent as usize]).collect();
            return Cut::new(graph, sides, wanted).refined();
        }
    }
    // Start with one seed vertex. Refinement balances the sides, growing the part by the best gain
    // each time.
    let seed = rng.u32(graph.vertices());
    Cut::new(graph, graph.vertices().map(|vertex| vertex == seed).collect(), wanted).refined()
}

/// Heavy-edge matching: pairs each vertex with the unpaired neighbour on its heaviest edge, or else
/// with itself.
fn heavy_pairs(graph: &TrafficGraph, rng: &mut Rng) -> Vec<[u32; 2]> {
    let ranks: u32 = graph.vertices().map(|vertex| graph.size(vertex)).sum();
    // Vertices that grow too large leave no way to balance the sides.
    let largest = (2 * ranks / COARSEST).max(2);
    let mut is_taken = vec![false; graph.len()];
    let mut pairs = Vec::with_capacity(graph.len());
    let start = rng.u32(graph.vertices());
    for vertex in (start..graph.len() as u32).chain(0..start) {
        if std::mem::replace(&mut is_taken[vertex as usize], true) {
            continue;
        }
        let room = largest.saturating_sub(graph.size(vertex));
        let free = (graph.links(vertex).iter())
            .filter(|link| !is_taken[link.to as usize] && graph.size(link.to) <= room);
        let mate = free.max_by_key(|link| (link.weight, rng.u8(..))).map_or(vertex, |link| link.to);
        is_taken[mate as usize] = true;
        pairs.push([vertex, mate]);
    }
    pairs
}

/// Picks a random edge, and splits the vertices by which of its ends is nearer. In a grid, that cut
/// is a plane across the edge's axis.
fn flat<'a>(graph: &'a TrafficGraph, wanted: usize, rng: &mut Rng) -> Cut<'a> {
    let a = rng.u32(graph.vertices());
    let b = rng.choice(graph.links(a)).map_or(a, |link| link.to);
    let [(_, from_a), (_, from_b)] = [a, b].map(|end| graph.breadth_first(end));
    let sides: Vec<bool> = from_a.iter().zip(from_b).map(|(&a, b)| a < b).collect();
    Cut::new(graph, sides, wanted).refined()
}

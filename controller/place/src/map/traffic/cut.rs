//! A split of a graph in two, improved by the method of Fiduccia and Mattheyses (1982).

use std::collections::binary_heap::{BinaryHeap, PeekMut};

use super::graph::TrafficGraph;

/// Bounds refinement when every pass gains only a little. It usually stops much sooner.
const MAX_PASSES: usize = 12;
/// A pass ends after this many moves in a row without a gain, or after half as many as the border
/// has vertices if that is more.
const MIN_FRUITLESS_MOVES: usize = 8;

/// The quality of a cut, lower being better: first the imbalance of the sides, then the weight of
/// the edges between them.
pub type CutScore = (i64, i64);

/// Each vertex is on the side `false` or `true`.
pub struct Cut<'a> {
    graph: &'a TrafficGraph,
    sides: Vec<bool>,
    /// For each vertex, how much the cut's weight falls if it changes sides.
    gains: Vec<i64>,
    /// The gain of each vertex while all its neighbours are on its own side.
    least_gains: Vec<i64>,
    weight: i64,
    /// How many ranks too many side `true` has; negative if too few.
    excess: i64,
    /// The largest excess that still counts as balanced. It is 0 when every vertex is a single
    /// rank.
    tolerance: i64,
}

/// The vertices that may still move in this pass, by side. Among equal gains the most recently
/// updated vertex comes first, which lets a series of zero-gain moves straighten a border.
struct Candidates {
    heaps: [BinaryHeap<(i64, u32, u32)>; 2],
    is_locked: Vec<bool>,
    clock: u32,
}

impl<'a> Cut<'a> {
    /// A split whose side `true` should have `wanted` ranks.
    pub fn new(graph: &'a TrafficGraph, sides: Vec<bool>, wanted: usize) -> Self {
        let (mut weight, mut excess, mut largest) = (0, -(wanted as i64), 1);
        let gain = |vertex: u32| {
            let side = sides[vertex as usize];
            let (mut all, mut across) = (0, 0);
            for link in graph.links(vertex) {
                all += link.weight;
                across += i64::from(sides[link.to as usize] != side) * link.weight;
            }
            largest = largest.max(graph.size(vertex));
            if side {
                weight += across;
                excess += i64::from(graph.size(vertex));
            }
            (2 * across - all, -all)
        };
        let (gains, least_gains) = graph.vertices().map(gain).unzip();
        let tolerance = i64::from(largest) - 1;
        Self { graph, sides, gains, least_gains, weight, excess, tolerance }
    }

    pub fn score(&self) -> CutScore {
        ((self.excess.abs() - self.tolerance).max(0), self.weight)
    }

    pub fn into_sides(self) -> Vec<bool> {
        self.sides
    }

    /// Balances the sides, and lowers the weight until a pass gains nothing.
    pub fn refined(mut self) -> Self {
        for _ in 0..MAX_PASSES {
            let before = self.score();
            self.pass();
            if self.score() == before {
                break;
            }
        }
        self
    }

    /// One pass: moves each vertex at most once, even at a loss, and then rolls back to the best
    /// state seen.
    fn pass(&mut self) {
        let mut border = [Vec::new(), Vec::new()];
        for (vertex, (&gain, &least)) in (0..).zip(self.gains.iter().zip(&self.least_gains)) {
            if gain > least {
                border[usize::from(self.sides[vertex as usize])].push((gain, 0, vertex));
            }
        }
        let max_fruitless_moves = MIN_FRUITLESS_MOVES.max((border[0].len() + border[1].len()) / 2);
        let is_locked = vec![false; self.graph.len()];
        let mut candidates =
            Candidates { heaps: border.map(BinaryHeap::from), is_locked, clock: 0 };
        let mut best = self.score();
        let mut since_best = Vec::new();
        while since_best.len() < max_fruitless_moves
            && let Some(vertex) = self.choose(&mut candidates)
        {
            candidates.is_locked[vertex as usize] = true;
            self.flip(vertex);
            for link in self.graph.links(vertex) {
                if self.sides[link.to as usize] != self.sides[vertex as usize] {
                    self.offer(&mut candidates, link.to);
                }
            }
            since_best.push(vertex);
            if self.score() < best {
                best = self.score();
                since_best.clear();
            }
        }
        for vertex in since_best {
            self.flip(vertex);
        }
    }

    fn offer(&self, candidates: &mut Candidates, vertex: u32) {
        if !candidates.is_locked[vertex as usize] {
            candidates.clock += 1;
            let entry = (self.gains[vertex as usize], candidates.clock, vertex);
            candidates.heaps[usize::from(self.sides[vertex as usize])].push(entry);
        }
    }

    /// The best move, from the larger side if the sides are out of balance.
    fn choose(&self, candidates: &mut Candidates) -> Option<u32> {
        if self.excess.abs() <= self.tolerance {
            let best = [false, true].map(|side| self.best_on(side, candidates));
            return best.into_iter().flatten().max_by_key(|&vertex| self.gains[vertex as usize]);
        }
        let larger = self.excess > 0;
        self.best_on(larger, candidates).or_else(|| {
            // The larger side has no border vertex left, as between parts with no traffic, so offer
            // all its vertices.
            let inner = self.graph.vertices().filter(|&it| self.sides[it as usize] == larger);
            for vertex in inner {
                self.offer(candidates, vertex);
            }
            self.best_on(larger, candidates)
        })
    }

    /// The movable vertex with the highest gain on `side`. The heap is updated lazily: a gain that
    /// rises gets a new entry at once, and one that falls is corrected here.
    fn best_on(&self, side: bool, candidates: &mut Candidates) -> Option<u32> {
        loop {
            let mut top = candidates.heaps[usize::from(side)].peek_mut()?;
            let (gain, _, vertex) = *top;
            let actual = self.gains[vertex as usize];
            if candidates.is_locked[vertex as usize] || gain < actual {
                PeekMut::pop(top);
            } else if gain > actual {
                top.0 = actual;
            } else {
                return Some(vertex);
            }
        }
    }

    fn flip(&mut self, vertex: u32) {
        let at = vertex as usize;
        let side = !self.sides[at];
        self.sides[at] = side;
        self.excess += i64::from(self.graph.size(vertex)) * if side { 1 } else { -1 };
        self.weight -= self.gains[at];
        self.gains[at] = -self.gains[at];
        for link in self.graph.links(vertex) {
            let is_joined = self.sides[link.to as usize] == side;
            self.gains[link.to as usize] += link.weight * if is_joined { -2 } else { 2 };
        }
    }
}

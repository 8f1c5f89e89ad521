//! The layouts that each of `search`'s strategies tries for one job.

use std::collections::HashSet;

use super::divide::{Branch, Preference};
use super::reorder;
use super::scorer::Scorer;
use crate::allocate::reference::SwitchScope;
use crate::allocate::request::{LeafChoice, Take};
use crate::cost::{self, LeafRun, TOLERANCE};
use crate::profile::{CommClass, CommPattern};
use crate::topology::SwitchId;

/// How many of the coarsest grains that fit are tried.
const GRAINS: usize = 3;
/// The shares of a leaf that [`Strategy::Spread`] tries to keep its communicating nodes within.
const CEILINGS: [f64; 4] = [0.25, 0.5, 0.75, 1.0];
/// The most switches of one level that are tried as the job's scope, fullest first.
const SCOPES_PER_LEVEL: usize = 32;

/// How far `search` departs from `adaptive`. Every strategy also puts the ranks in the
/// cheapest order that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Takes the same nodes as `adaptive`, so it never costs more.
    Cautious,
    /// Takes powers of two from each leaf and each switch above, on few leaves.
    Packed,
    /// Like `Packed`, but may leave part of each leaf free to lower contention.
    Spread,
}

impl Strategy {
    /// Every strategy, from the least bold.
    pub const ALL: [Self; 3] = [Self::Cautious, Self::Packed, Self::Spread];

    /// The strategy's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cautious => "cautious",
            Self::Packed => "packed",
            Self::Spread => "spread",
        }
    }

    pub(in crate::allocate) fn choose(self, job: &SwitchScope) -> LeafChoice {
        let Best { mut runs, scope, tried, .. } = self.select(job);
        let (topology, pattern) = (job.cluster.topology, job.request.profile.pattern);
        let first = cost::cost(topology, &runs, pattern);
        reorder::improve(topology, &mut runs, pattern);
        let (cost, runs) = reorder::centred(topology, &runs, pattern);
        let saved = first - cost;
        let mut reason = match tried {
            1 => format!("the {} strategy takes the nodes that adaptive would", self.name()),
            _ => format!(
                "of {tried} layouts that the {} strategy tried, this has the least cost plus harm \
                 to later jobs",
                self.name()
            ),
        };
        if saved > TOLERANCE {
            reason += &format!("; reordering the ranks saved {saved:.2}");
        }
        LeafChoice { takes: runs.iter().map(|run| (run.leaf, run.nodes)).collect(), scope, reason }
    }

    /// Decides how many nodes each leaf gives. Only these counts affect later jobs; the order of
    /// the leaves does not.
    pub(super) fn select<'a>(self, job: &SwitchScope<'a>) -> Best<'a> {
        let mut best = Best::new(Scorer::new(job.cluster, job.request), &job.adaptive());
        // A job with no cost to save is best left to fill the gaps.
        let has_cost = job.request.profile.class == CommClass::Comm && job.request.nodes > 1;
        if self == Self::Cautious || !has_cost {
            return best;
        }
        best.consider(&job.best_fit().takes, best.scope);
        let ceilings = if self == Self::Spread { &CEILINGS[..] } else { &[1.0] };
        for scope in scopes(job) {
            match job.cluster.topology.switch(scope).level {
                0 => best.consider(&[(scope, job.request.nodes)], scope),
                _ => best.try_under(scope, ceilings),
            }
        }
        best
    }
}

/// The switches to search under: every leaf that can hold the whole job or, if none can, the
/// switches that can hold it on the lowest such level and the next.
fn scopes(job: &SwitchScope) -> Vec<SwitchId> {
    let topology = job.cluster.topology;
    let lowest = topology.switch(job.switch).level;
    let highest = if lowest == 0 { 0 } else { lowest + 1 };
    let mut fitting: Vec<_> = (topology.switches())
        .filter(|(_, switch)| (lowest..=highest).contains(&switch.level))
        .map(|(id, switch)| (switch.level, job.cluster.free_under(id), id))
        .filter(|&(_, free, _)| free >= job.request.nodes)
        .collect();
    fitting.sort_unstable();
    if lowest == 0 {
        return fitting.into_iter().map(|(.., id)| id).collect();
    }
    // The spines of a fat tree all span the same leaves, so one of them is enough.
    let mut spans = HashSet::new();
    fitting.retain(|&(.., id)| spans.insert(&topology.switch(id).leaves));
    let levels = fitting.chunk_by(|a, b| a.0 == b.0);
    levels.flat_map(|level| level.iter().take(SCOPES_PER_LEVEL)).map(|&(.., id)| id).collect()
}

/// The best layout so far.
pub(super) struct Best<'a> {
    scorer: Scorer<'a>,
    pub runs: Vec<LeafRun>,
    score: f64,
    scope: SwitchId,
    tried: usize,
}

impl<'a> Best<'a> {
    fn new(scorer: Scorer<'a>, first: &LeafChoice) -> Self {
        let mut best =
            Self { scorer, runs: Vec::new(), score: f64::INFINITY, scope: first.scope, tried: 0 };
        best.consider(&first.takes, first.scope);
        best
    }

    pub fn cost(&self) -> f64 {
        let Scorer { cluster, request, .. } = self.scorer;
        reorder::centred(cluster.topology, &self.runs, request.profile.pattern).0
    }

    fn consider(&mut self, takes: &[Take], scope: SwitchId) {
        self.tried += 1;
        let runs: Vec<LeafRun> = takes.iter().map(|&(leaf, n)| self.scorer.run(leaf, n)).collect();
        if let Some(score) = self.scorer.score_below(self.score - TOLERANCE, &runs) {
            (self.runs, self.score, self.scope) = (runs, score, scope);
        }
    }

    /// Tries each grain twice: with the lowest ceiling that leaves room for the job, and with no
    /// ceiling.
    fn try_under(&mut self, scope: SwitchId, ceilings: &[f64]) {
        let nodes = self.scorer.request.nodes;
        let mut tree = Branch::under(self.scorer.cluster, scope);
        let mut takes = Vec::new();
        for grain in self.grains(scope) {
            let mut tightest = None;
            for &ceiling in ceilings {
                if tightest.is_some() && ceiling < 1.0 {
                    continue;
                }
                let room = tree.offer(&self.scorer, grain, ceiling);
                if room < nodes || tightest.replace(room) == Some(room) {
                    continue;
                }
                for preference in Preference::ALL {
                    takes.clear();
                    tree.divide(nodes, grain, preference, &mut takes);
                    self.consider(&takes, scope);
                }
            }
        }
    }

    /// The powers of two in whose multiples leaves may give nodes. With a grain of `2^k`, the
    /// first `k` steps of RHVD and RD stay within leaves.
    fn grains(&self, scope: SwitchId) -> Vec<u32> {
        let Scorer { cluster, request, .. } = self.scorer;
        let free = || cluster.topology.switch(scope).leaves.iter().map(|&l| cluster.load(l).free);
        let widest = free().max().unwrap_or(1).min(request.nodes);
        let mut grains: Vec<u32> = ((0..=widest.ilog2()).rev().map(|bit| 1 << bit))
            .filter(|grain| free().map(|free| free / grain).sum::<u32>() >= request.nodes / grain)
            .take(GRAINS)
            .collect();
        // Half of RHVD's cost is in its first step, so it gains nothing from a grain of 1.
        if request.profile.pattern != CommPattern::Rhvd && !grains.contains(&1) {
            grains.push(1);
        }
        grains
    }
}

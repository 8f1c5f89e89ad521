//! The figures that `top` shows of a job. Pure.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_model::{Efficiency, JobTotals, NodeCoverage, Phase, RankTotals};
use serde::Serialize;

/// A rank is the straggler if it computes for this much more of its time than the mean rank.
const STRAGGLER_LEAD: f64 = 0.05;

/// Fractions of the ranks' time since they began. They add up to 1.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shares {
    pub compute: f64,
    pub mpi: f64,
    pub frozen: f64,
}

impl Shares {
    /// `None` until a rank has run.
    pub fn of(ranks: &[RankTotals]) -> Option<Self> {
        let sum = |time: fn(&RankTotals) -> f64| ranks.iter().map(time).sum::<f64>();
        let wall_s = sum(|rank| rank.wall_s);
        (wall_s > 0.0).then(|| Self {
            compute: sum(RankTotals::useful_s) / wall_s,
            mpi: sum(|rank| rank.mpi_s) / wall_s,
            frozen: sum(|rank| rank.frozen_s) / wall_s,
        })
    }
}

/// One function, over all ranks.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Call {
    pub function: String,
    pub count: u64,
    pub time_s: f64,
    /// Of the ranks' time.
    pub share: f64,
    pub exact: bool,
    pub at_least: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Straggler {
    pub rank: u32,
    pub host: String,
    /// The share of its running time in which it computes, and the same for the others together.
    pub compute: f64,
    pub others: f64,
}

/// A running job, as `top --json` prints it.
#[derive(Clone, Debug, Serialize)]
pub struct Job {
    pub id: String,
    pub user: String,
    pub program: Option<String>,
    pub nodes: usize,
    /// As the launcher gave it. It is more than the ranks in `phases` if some are not seen.
    pub world_size: Option<u32>,
    pub phases: BTreeMap<&'static str, usize>,
    pub wall_s: f64,
    pub shares: Option<Shares>,
    pub efficiency: Option<Efficiency>,
    /// Whether those are of all ranks, from their start, and not estimated.
    pub exact: bool,
    pub stalled_s: f64,
    pub straggler: Option<Straggler>,
    /// The costliest first.
    pub calls: Vec<Call>,
    pub unobserved: usize,
    #[serde(skip)]
    pub ranks: Vec<RankTotals>,
}

impl Job {
    /// Joins a job's parts on each of its nodes.
    pub fn new(id: String, user: String, mut parts: Vec<JobTotals>) -> Self {
        parts.iter_mut().for_each(|part| keep_running_worlds(&mut part.ranks));
        let (whole, coverage) = JobTotals::merge(parts);
        let stalled_s = whole.stalled_s();
        let JobTotals { program, world_size, ranks, unobserved, .. } = whole;
        let is_whole = coverage == NodeCoverage::All
            && unobserved.is_empty()
            && ranks.len() >= world_size.unwrap_or(0) as usize
            && ranks.iter().all(|rank| !rank.partial);
        let count = |phase| ranks.iter().filter(|rank| rank.phase == phase).count();
        Self {
            id,
            user,
            program,
            nodes: ranks.iter().map(|rank| &rank.host).collect::<BTreeSet<_>>().len(),
            world_size,
            phases: Phase::ALL.into_iter().map(|phase| (phase.name(), count(phase))).collect(),
            wall_s: ranks.iter().map(|rank| rank.wall_s).fold(0.0, f64::max),
            shares: Shares::of(&ranks),
            efficiency: Efficiency::of(&ranks),
            exact: is_whole && ranks.iter().all(|rank| rank.exact),
            stalled_s,
            straggler: straggler(&ranks),
            calls: calls(&ranks, is_whole),
            unobserved: unobserved.len(),
            ranks,
        }
    }

    pub fn count(&self, phase: Phase) -> usize {
        self.phases.get(phase.name()).copied().unwrap_or(0)
    }
}

/// A script's earlier runs of `mpirun` are not what the job does now.
fn keep_running_worlds(ranks: &mut Vec<RankTotals>) {
    let running = ranks.iter().filter(|rank| rank.phase != Phase::Finished);
    let mut worlds: BTreeSet<u32> = running.map(|rank| rank.world).collect();
    if worlds.is_empty() {
        worlds.extend(ranks.iter().map(|rank| rank.world).max());
    }
    ranks.retain(|rank| worlds.contains(&rank.world));
}

fn straggler(ranks: &[RankTotals]) -> Option<Straggler> {
    let shares: Vec<(&RankTotals, f64)> = (ranks.iter().filter(|rank| rank.running_s() > 0.0))
        .map(|rank| (rank, rank.useful_s() / rank.running_s()))
        .collect();
    let &(slowest, compute) = shares.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let others = (shares.iter().map(|it| it.1).sum::<f64>() - compute) / (shares.len() - 1) as f64;
    (shares.len() > 1 && compute - others >= STRAGGLER_LEAD).then(|| Straggler {
        rank: slowest.rank,
        host: slowest.host.clone(),
        compute,
        others,
    })
}

fn calls(ranks: &[RankTotals], is_whole: bool) -> Vec<Call> {
    let wall_s: f64 = ranks.iter().map(|rank| rank.wall_s).sum();
    let mut sums: BTreeMap<&str, Call> = BTreeMap::new();
    for (function, totals) in ranks.iter().flat_map(|rank| &rank.calls) {
        let fresh = || Call { function: function.clone(), exact: is_whole, ..Call::default() };
        let sum = sums.entry(function).or_insert_with(fresh);
        sum.count = sum.count.saturating_add(totals.count);
        sum.time_s += totals.time_s;
        sum.share = if wall_s > 0.0 { sum.time_s / wall_s } else { 0.0 };
        sum.exact &= totals.exact;
        sum.at_least |= totals.at_least;
    }
    let mut calls: Vec<Call> = sums.into_values().collect();
    calls.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
    calls
}

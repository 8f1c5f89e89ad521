//! The progress of a running job, as each heartbeat reports it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Efficiency, JobTotals, Phase, RankTotals};

/// The ranks of a job's latest world, in sums that add up over nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// How many are in each phase.
    pub phases: BTreeMap<Phase, u32>,
    /// Their useful seconds.
    pub useful_s: f64,
    /// The most useful seconds of any.
    pub most_useful_s: f64,
    /// The longest that any was allowed to run.
    pub most_running_s: f64,
    /// Whether any figure is estimated or incomplete.
    pub inexact: bool,
    /// How many ranks the world has on all nodes.
    pub world_size: Option<u32>,
}

impl Progress {
    /// Of one node's ranks.
    pub fn of(totals: &JobTotals) -> Self {
        let of_rank = |rank: &RankTotals| Self {
            phases: [(rank.phase, 1)].into(),
            useful_s: rank.useful_s(),
            most_useful_s: rank.useful_s(),
            most_running_s: rank.running_s(),
            inexact: !rank.exact || rank.partial || !totals.unobserved.is_empty(),
            world_size: totals.world_size,
        };
        let latest = totals.ranks.chunk_by(|a, b| a.world == b.world).next_back();
        latest.into_iter().flatten().fold(Self::default(), |sum, rank| sum.and(&of_rank(rank)))
    }

    /// With another node's ranks.
    pub fn and(mut self, other: &Self) -> Self {
        for (&phase, &ranks) in &other.phases {
            let count = self.phases.entry(phase).or_default();
            *count = count.saturating_add(ranks);
        }
        Self {
            phases: self.phases,
            useful_s: self.useful_s + other.useful_s,
            most_useful_s: self.most_useful_s.max(other.most_useful_s),
            most_running_s: self.most_running_s.max(other.most_running_s),
            inexact: self.inexact || other.inexact,
            world_size: self.world_size.max(other.world_size),
        }
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.phases.values().copied().fold(0, u32::saturating_add)
    }

    /// Whether every rank is here, with exact figures.
    pub fn is_exact(&self) -> bool {
        !self.inexact && self.world_size.is_none_or(|size| size <= self.ranks())
    }

    /// `None` until a rank has run.
    pub fn efficiency(&self) -> Option<Efficiency> {
        let ranks = f64::from(self.ranks());
        Efficiency::from_sums(
            self.useful_s,
            self.most_useful_s * ranks,
            self.most_running_s * ranks,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efficiency_over_nodes_is_that_of_all_ranks() {
        let rank = |mpi_s| RankTotals { wall_s: 8.0, mpi_s, exact: true, ..RankTotals::default() };
        let ranks = vec![rank(1.0), rank(4.0), rank(6.0)];
        let node = |ranks: &[RankTotals]| {
            Progress::of(&JobTotals {
                ranks: ranks.into(),
                world_size: Some(3),
                ..Default::default()
            })
        };
        assert!(!node(&ranks[..1]).is_exact());
        let both = node(&ranks[..1]).and(&node(&ranks[1..]));
        assert_eq!((both.efficiency(), both.is_exact()), (Efficiency::of(&ranks), true));
    }
}

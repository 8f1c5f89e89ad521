//! The parallel efficiency metrics of POP (Performance Optimisation and Productivity).

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::totals::RankTotals;

/// A job's POP efficiencies, as fractions from 0 to 1, where 1 is ideal. Useful time is time
/// neither in MPI, nor frozen, nor unknown.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Efficiency {
    /// `load_balance` times `communication`: the share of the ranks' time that was useful.
    pub parallel: f64,
    /// The ranks' mean useful time divided by their maximum useful time.
    pub load_balance: f64,
    /// The ranks' maximum useful time divided by their maximum unfrozen time.
    pub communication: f64,
}

impl Efficiency {
    /// The efficiencies of `ranks`, or `None` until a rank has run. Maxima are taken within each
    /// world, since ranks of different worlds never wait for each other.
    pub fn of(ranks: &[RankTotals]) -> Option<Self> {
        let mut worlds: BTreeMap<u32, Vec<&RankTotals>> = BTreeMap::new();
        for rank in ranks {
            worlds.entry(rank.world).or_default().push(rank);
        }
        let slowest_times_ranks = |time: fn(&RankTotals) -> f64| -> f64 {
            let slowest = |world: &[&RankTotals]| world.iter().map(|r| time(r)).fold(0.0, f64::max);
            worlds.values().map(|world| slowest(world) * world.len() as f64).sum()
        };
        let useful: f64 = ranks.iter().map(RankTotals::useful_s).sum();
        let balanced = slowest_times_ranks(RankTotals::useful_s);
        Self::from_sums(useful, balanced, slowest_times_ranks(RankTotals::running_s))
    }

    /// Each efficiency, with its name in metric labels.
    pub fn by_name(&self) -> [(&'static str, f64); 3] {
        [
            ("parallel", self.parallel),
            ("load_balance", self.load_balance),
            ("communication", self.communication),
        ]
    }

    /// The efficiencies from three sums over ranks: useful time, useful time if every rank had the
    /// maximum, and unfrozen time if every rank had the maximum.
    pub(crate) fn from_sums(useful: f64, balanced: f64, available: f64) -> Option<Self> {
        (available > 0.0).then(|| Self {
            parallel: useful / available,
            load_balance: if balanced > 0.0 { useful / balanced } else { 1.0 },
            communication: balanced / available,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(world: u32, wall_s: f64, mpi_s: f64, frozen_s: f64) -> RankTotals {
        RankTotals { world, wall_s, mpi_s, frozen_s, ..RankTotals::default() }
    }

    #[test]
    fn frozen_time_is_neither_useful_nor_lost() {
        let efficiency = Efficiency::of(&[rank(0, 12.0, 2.0, 4.0), rank(0, 12.0, 5.0, 4.0)]);
        let expected = Efficiency { parallel: 0.5625, load_balance: 0.75, communication: 0.75 };
        assert_eq!(efficiency, Some(expected));
    }

    #[test]
    fn a_short_world_does_not_unbalance_a_long_one() {
        let efficiency = Efficiency::of(&[rank(0, 1.0, 0.0, 0.0), rank(1, 9.0, 0.0, 0.0)]);
        assert_eq!(efficiency.unwrap().load_balance, 1.0);
    }

    #[test]
    fn no_time_gives_no_figure() {
        assert_eq!(Efficiency::of(&[rank(0, 0.0, 0.0, 0.0)]), None);
    }
}

//! What scavenging has given and cost a job, and what it would yield from one that had none.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

use crate::core_time::TimePart;
use crate::summary::JobSummary;
use crate::totals::RankTotals;

/// The bill of a job that shared its cores with a scavenger job, or was one. All of it is estimated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lending {
    /// The core-seconds in which scavengers ran on this job's cores.
    pub lent_core_s: f64,
    /// The core-seconds in which this job ran on other jobs' cores.
    pub borrowed_core_s: f64,
    /// The seconds for which the lending jobs' speed was measured, summed over launches and nodes.
    pub measured_s: f64,
    /// The part of those seconds that lending cost them.
    pub lost_s: f64,
    /// The true loss is within this of `lost_s`, 19 times in 20.
    pub error_s: f64,
}

impl Lending {
    /// The slowdown that a job may suffer, unless its site sets another.
    pub const MAX_SLOWDOWN: f64 = 0.02;
    /// The largest share of the time in which a job lends. The rest shows its speed alone.
    pub const MAX_DUTY: f64 = 0.875;

    pub(crate) fn is_scavengers(&self) -> bool {
        self.borrowed_core_s > self.lent_core_s
    }

    /// How much longer the lending jobs took while a scavenger was beside them, with its error.
    pub fn slowdown(&self) -> Option<(f64, f64)> {
        let alone_s = self.measured_s - self.lost_s;
        (alone_s > 0.0).then(|| (self.lost_s / alone_s, self.error_s / alone_s))
    }

    /// The core-seconds that a job could have lent within [`MAX_SLOWDOWN`](Self::MAX_SLOWDOWN): its
    /// unused cores, and the waits that were timed one by one and are long enough for a park.
    pub fn forecast_core_s(summary: &JobSummary, ranks: &[RankTotals]) -> f64 {
        /// The part of a wait that passes before its park, and the delay that the park causes.
        const GRACE_S: f64 = 100e-6;
        const DELAY_S: f64 = 40e-6;
        let (mut waits, mut parked_s) = (0.0, 0.0);
        let kinds = ranks.iter().flat_map(|rank| &rank.histograms);
        let waiting =
            kinds.filter(|(kind, _)| ["send", "receive", "wait", "collective"].contains(&&***kind));
        for bucket in waiting.flat_map(|(_, histograms)| &histograms.duration_ns) {
            let length_s = bucket.below as f64 * 0.75e-9;
            if length_s > GRACE_S {
                waits += bucket.count as f64;
                parked_s += bucket.count as f64 * (length_s - GRACE_S);
            }
        }
        let (time, rank_s) = (summary.cores.seconds, summary.time.running_s.max(f64::EPSILON));
        let duty = (Self::MAX_SLOWDOWN / (waits * DELAY_S / rank_s)).min(Self::MAX_DUTY);
        duty * (parked_s.min(time[TimePart::Mpi]) + time[TimePart::Unused])
    }
}

/// Nodes measure the same slowdown, so their errors are added and not taken to cancel.
impl Add for Lending {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            lent_core_s: self.lent_core_s + other.lent_core_s,
            borrowed_core_s: self.borrowed_core_s + other.borrowed_core_s,
            measured_s: self.measured_s + other.measured_s,
            lost_s: self.lost_s + other.lost_s,
            error_s: self.error_s + other.error_s,
        }
    }
}

impl Sub for Lending {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let Self { lent_core_s, borrowed_core_s, measured_s, lost_s, error_s } = other;
        self + Self {
            lent_core_s: -lent_core_s,
            borrowed_core_s: -borrowed_core_s,
            measured_s: -measured_s,
            lost_s: -lost_s,
            error_s: -error_s,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::summary::NodeCoverage;
    use crate::totals::{Bucket, JobTotals, KindHistograms};

    /// The forecast for one rank that waits for half of 100 s, in waits of the bucket `below`.
    fn forecast(below: u64) -> f64 {
        let duration_ns = vec![Bucket { below, count: (50.0 / (below as f64 * 0.75e-9)) as u64 }];
        let histograms = [("wait".into(), KindHistograms { duration_ns, size_bytes: Vec::new() })];
        let rank = RankTotals {
            wall_s: 100.0,
            mpi_s: 50.0,
            histograms: histograms.into(),
            ..Default::default()
        };
        let totals = JobTotals { ranks: vec![rank], ..JobTotals::default() };
        Lending::forecast_core_s(&JobSummary::of(&totals, NodeCoverage::All), &totals.ranks).round()
    }

    #[test]
    fn long_waits_yield_most_of_their_time_and_short_ones_none() {
        assert_eq!([1 << 24, 1 << 19, 1 << 16].map(forecast), [43.0, 15.0, 0.0]);
    }
}

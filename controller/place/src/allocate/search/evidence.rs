//! The statistical test of whether a strategy has done better than the cautious one.
//!
//! The thresholds are high because an early lead often does not last: a strategy gains by
//! fragmenting leaves, and loses when the cluster fills. Switching back does not undo the
//! fragmentation at once.

/// The factor by which the sums decay with each job. They halve in 700 jobs.
const DECAY: f64 = 0.999;
/// The sum of the jobs' relative gains must be this many standard errors above zero.
const STANDARD_ERRORS: f64 = 7.0;
/// The lead must be at least this share of the cautious strategy's total cost.
const OF_ALL_COSTS: f64 = 0.04;
/// The required lead grows by this many times the cost of the running jobs, whose harm to later
/// jobs is not yet known.
const OF_RUNNING_COSTS: f64 = 2.0;
/// The lead must also be this many times its largest drop from an earlier peak.
const OF_DEEPEST_FALL: f64 = 6.0;
/// The strategy in use has to reach only this share of each threshold to stay in use.
const LEADER_THRESHOLD_SHARE: f64 = 0.8;

/// Exponentially decaying sums over the communication-intensive jobs.
#[derive(Clone, Debug, Default)]
pub(super) struct StrategyEvidence {
    baseline: f64,
    lead: f64,
    gains: f64,
    squared_gains: f64,
    fall: f64,
    deepest_fall: f64,
}

impl StrategyEvidence {
    /// Records a job's cost under the cautious strategy (`baseline`) and under this one (`cost`).
    pub fn add(&mut self, baseline: f64, cost: f64) {
        if baseline + cost == 0.0 {
            return;
        }
        let saved = baseline - cost;
        // The gain is relative, so that a few huge jobs do not outweigh all others.
        let gain = saved / (baseline + cost);
        self.baseline = self.baseline * DECAY + baseline;
        self.lead = self.lead * DECAY + saved;
        self.gains = self.gains * DECAY + gain;
        self.squared_gains = self.squared_gains * DECAY * DECAY + gain * gain;
        self.fall = (self.fall * DECAY - saved).max(0.0);
        self.deepest_fall = (self.deepest_fall * DECAY).max(self.fall);
    }

    /// The cost that the strategy has saved, if that passes every threshold.
    pub fn proven_lead(&self, running_costs: f64, is_followed: bool) -> Option<f64> {
        let share = if is_followed { LEADER_THRESHOLD_SHARE } else { 1.0 };
        let margin = OF_ALL_COSTS * self.baseline + OF_RUNNING_COSTS * running_costs;
        let is_steady = self.gains > share * STANDARD_ERRORS * self.squared_gains.sqrt();
        let is_large = self.lead > share * margin.max(OF_DEEPEST_FALL * self.deepest_fall);
        (is_steady && is_large).then_some(self.lead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(stretches: &[(usize, f64)]) -> StrategyEvidence {
        let mut evidence = StrategyEvidence::default();
        for &(jobs, cost) in stretches {
            for _ in 0..jobs {
                evidence.add(100.0, cost);
            }
        }
        evidence
    }

    #[test]
    fn only_a_long_and_large_lead_is_proof() {
        assert!(after(&[(60, 80.0)]).proven_lead(100.0, false).is_some());
        assert!(after(&[(20, 10.0)]).proven_lead(100.0, false).is_none(), "too few jobs");
        assert!(after(&[(500, 98.0)]).proven_lead(100.0, false).is_none(), "too small");
        assert!(after(&[(60, 80.0)]).proven_lead(5000.0, false).is_none(), "all still running");
    }

    #[test]
    fn a_drop_ends_a_proven_lead_and_is_forgotten_in_time() {
        let fallen = after(&[(200, 80.0), (10, 200.0)]);
        assert!(fallen.lead > 0.0 && fallen.proven_lead(100.0, true).is_none());
        assert!(
            after(&[(200, 80.0), (10, 200.0), (300, 80.0)]).proven_lead(100.0, false).is_some()
        );
    }
}

//! A job's recent activity, and the speeds that follow from it.

use lockstep_model::JobUsage;

/// A window holds between one and two times this much running time, in seconds.
const HALF_WINDOW_S: f64 = 0.4;

/// A job is *hot* above this many calls a second for each rank: the probes that parking needs would
/// cost too much.
const MAX_CALL_RATE: f64 = 12_000.0;

/// A job is hot too if its ranks spend this share of their time in calls that cannot be counted. It
/// is about what calls of a microsecond take at that rate.
const MAX_UNCOUNTED: f64 = 0.01;

/// A call rate measured over fewer of the program's steps than this is not trusted.
const MIN_STEPS: f64 = 3.0;

/// A job's running time is its wall time less its frozen time. While it is frozen both grow, and
/// rounding can make the difference fall by this much.
const ROUNDING_S: f64 = 1e-3;

/// A job's activity, summed over an interval of its running time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UsageInterval {
    pub running_s: f64,
    cpu_s: f64,
    mpi_s: f64,
    parked_s: f64,
    calls: f64,
    uncounted_s: f64,
    /// This field and the next two hold their values at the end of the interval.
    ranks: f64,
    calls_per_step: f64,
    pub exact: bool,
}

/// A job's progress as a fraction of its progress alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    pub value: f64,
    /// The possible error of `value`, which comes from counting only whole steps.
    pub error: f64,
    /// The speed by the call rate alone. A value well above 1 means that the job's behaviour has
    /// changed since it was measured alone.
    pub by_calls: f64,
}

impl UsageInterval {
    /// The activity between two totals, or `None` if they do not come from the same processes.
    pub fn between(old: &JobUsage, new: &JobUsage) -> Option<Self> {
        // An estimate can fall, but an exact count falls only if the ranks are new ones.
        let calls = new.calls.checked_sub(old.calls).or((!new.exact).then_some(0))? as f64;
        (old.ranks == new.ranks && old.running_s <= new.running_s + ROUNDING_S).then(|| Self {
            running_s: (new.running_s - old.running_s).max(0.0),
            cpu_s: (new.cpu_s - old.cpu_s).max(0.0),
            mpi_s: (new.mpi_s - old.mpi_s).max(0.0),
            parked_s: (new.parked_s - old.parked_s).max(0.0),
            calls,
            uncounted_s: (new.uncounted_s - old.uncounted_s).max(0.0),
            ranks: new.ranks.into(),
            calls_per_step: new.calls_per_step.max(1).into(),
            exact: new.exact,
        })
    }

    pub fn then(self, later: Self) -> Self {
        Self {
            running_s: self.running_s + later.running_s,
            cpu_s: self.cpu_s + later.cpu_s,
            mpi_s: self.mpi_s + later.mpi_s,
            parked_s: self.parked_s + later.parked_s,
            calls: self.calls + later.calls,
            uncounted_s: self.uncounted_s + later.uncounted_s,
            ..later
        }
    }

    /// The number of cores that the job would keep busy without parking. Parked time counts, since
    /// the rank would have spun.
    pub fn demand(&self) -> f64 {
        self.rate(self.cpu_s + self.parked_s)
    }

    /// The job's *slack*: the fraction of the cores' time that it spends waiting in MPI, or does
    /// not use at all.
    pub fn slack(&self, cores: u32) -> f64 {
        let waiting = self.rate(self.mpi_s) / self.ranks.max(1.0);
        waiting.max(1.0 - self.working_cores() / f64::from(cores.max(1)))
    }

    /// Whether the job calls MPI too often to be parked. A job whose calls are neither counted nor
    /// estimated counts as hot too.
    pub fn is_hot(&self) -> bool {
        self.rate(self.calls) > MAX_CALL_RATE * self.ranks
            || self.rate(self.uncounted_s) > MAX_UNCOUNTED * self.ranks
            || (!self.exact && self.calls == 0.0 && self.ranks > 0.0)
    }

    /// The job's speed relative to `alone`. The call rate is the best measure, if calls are counted
    /// exactly and are frequent. Otherwise CPU time outside MPI is used, which errs low: a rank
    /// that waits for a core inside MPI is taken to be spinning.
    pub fn speed(&self, alone: &Self) -> Speed {
        let needed = alone.working_cores().max(f64::EPSILON);
        if !self.exact || alone.calls < MIN_STEPS * alone.calls_per_step {
            return Speed {
                value: (self.working_cores() / needed).min(1.0),
                error: 0.0,
                by_calls: 0.0,
            };
        }
        let expected = (alone.rate(alone.calls) * self.running_s).max(f64::EPSILON);
        let by_calls = self.calls / expected;
        let value = by_calls.min(self.rate(self.cpu_s) / needed).min(1.0);
        let error = alone.calls_per_step / 2.0 * (value / alone.calls + 1.0 / expected);
        Speed { value, error, by_calls }
    }

    fn working_cores(&self) -> f64 {
        self.rate(self.cpu_s - (self.mpi_s - self.parked_s)).max(0.0)
    }

    fn rate(&self, sum: f64) -> f64 {
        if self.running_s > 0.0 { sum / self.running_s } else { 0.0 }
    }
}

/// A job's recent activity. The older half is dropped all at once, so that past behaviour leaves no
/// trace, as it would in a moving average.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UsageWindow {
    older: UsageInterval,
    newer: UsageInterval,
}

impl UsageWindow {
    pub fn add(&mut self, interval: UsageInterval) {
        if self.newer.running_s >= HALF_WINDOW_S {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer = self.newer.then(interval);
    }

    pub fn sum(&self) -> UsageInterval {
        self.older.then(self.newer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second in which two inexact ranks went from 1,000 calls and 5 s uncounted to these.
    fn second(calls: u64, uncounted_s: f64) -> Option<UsageInterval> {
        let old = JobUsage { ranks: 2, calls: 1000, uncounted_s: 5.0, ..JobUsage::default() };
        UsageInterval::between(&old, &JobUsage { running_s: 1.0, calls, uncounted_s, ..old })
    }

    #[test]
    fn a_job_is_hot_while_it_makes_calls_that_have_only_a_lower_bound() {
        assert!(second(1800, 5.5).unwrap().is_hot());
        assert!(!second(1800, 5.0).unwrap().is_hot());
    }

    #[test]
    fn an_estimate_that_falls_does_not_mean_new_ranks() {
        assert_eq!(second(900, 5.0).map(|it| (it.calls, it.running_s)), Some((0.0, 1.0)));
    }
}

//! A job's recent activity, and the speeds that follow from it.

use lockstep_model::JobUsage;

/// A window holds between one and two times this much running time, in seconds.
const HALF_WINDOW_S: f64 = 0.4;

/// A job is *hot* above [`JobUsage::MAX_CALL_RATE`], or if its ranks spend this share of their time in
/// calls that cannot be counted. It is about what calls of a microsecond take at that rate.
const MAX_UNCOUNTED: f64 = 0.01;

/// Sharing is tried only if a job leaves this fraction of the cores' time unused.
pub(super) const WORTHWHILE_SLACK: f64 = 0.15;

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
    steady_calls: f64,
    steady_s: f64,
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
            steady_calls: new.steady_calls.saturating_sub(old.steady_calls) as f64,
            steady_s: (new.steady_s - old.steady_s).max(0.0),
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
            steady_calls: self.steady_calls + later.steady_calls,
            steady_s: self.steady_s + later.steady_s,
            uncounted_s: self.uncounted_s + later.uncounted_s,
            ..later
        }
    }

    /// The number of cores that the job would keep busy without parking. Parked time counts, since
    /// the rank would have spun.
    pub fn demand(&self) -> f64 {
        self.rate(self.cpu_s + self.parked_s)
    }

    /// Whether ranks, which spin when they have no work, went without their cores for a while.
    pub fn was_held_up(&self, cores: u32) -> bool {
        self.demand() < 0.93 * self.ranks.min(cores.into())
    }

    /// The job's *slack*: the fraction of the cores' time that it spends waiting in MPI, or does
    /// not use at all.
    pub fn slack(&self, cores: u32) -> f64 {
        let waiting = self.rate(self.mpi_s) / self.ranks.max(1.0);
        waiting.max(1.0 - self.working_cores() / f64::from(cores.max(1)))
    }

    /// Whether the job calls MPI too often to be parked. A job whose calls are neither counted nor
    /// estimated counts as hot too. Hot functions do not matter beside long waits in others.
    pub fn is_hot(&self) -> bool {
        let has_hot_functions = self.calls_too_often()
            || self.rate(self.uncounted_s) > MAX_UNCOUNTED * self.ranks
            || (!self.exact && self.calls == 0.0 && self.ranks > 0.0);
        let waits_long = self.rate(self.steady_s) >= WORTHWHILE_SLACK * self.ranks
            && self.steady_calls > 0.0
            && self.call_rate() <= JobUsage::MAX_CALL_RATE * self.ranks;
        has_hot_functions && !waits_long
    }

    /// Whether the job is known to be hot, and does not only lack counts.
    pub fn calls_too_often(&self) -> bool {
        self.rate(self.calls) > JobUsage::MAX_CALL_RATE * self.ranks
    }

    /// How many of the program's steps the steady calls stand for.
    pub fn steps(&self) -> f64 {
        self.steady_calls / self.calls_per_step.max(1.0)
    }

    pub fn call_rate(&self) -> f64 {
        self.rate(self.steady_calls)
    }

    pub fn has_call_rate(&self) -> bool {
        self.steps() >= MIN_STEPS
    }

    /// The job's speed relative to `alone`. The rate of steady calls is the best measure, if they are
    /// frequent. Otherwise CPU time outside MPI is used, which errs low: a rank that waits for a core
    /// inside MPI is taken to be spinning.
    pub fn speed(&self, alone: &Self) -> Speed {
        let needed = alone.working_cores().max(f64::EPSILON);
        // The steady calls stop growing when their function turns out to be hot.
        let is_unsteady = !self.exact && self.steady_calls == 0.0;
        if is_unsteady || !alone.has_call_rate() {
            return Speed {
                value: (self.working_cores() / needed).min(1.0),
                error: 0.0,
                by_calls: 0.0,
            };
        }
        let expected = (alone.call_rate() * self.running_s).max(f64::EPSILON);
        let by_calls = self.steady_calls / expected;
        // The sampler's estimate of a short time is too rough to overrule the calls.
        let by_cpu = if alone.exact { self.rate(self.cpu_s) / needed } else { 1.0 };
        let value = by_calls.min(by_cpu).min(1.0);
        let error = alone.calls_per_step / 2.0 * (value / alone.steady_calls + 1.0 / expected);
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

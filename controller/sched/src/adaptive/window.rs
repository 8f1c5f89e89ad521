//! A job's recent activity, and the speeds that follow from it.

use lockstep_model::JobUsage;

/// A window holds between one and two times this much running time.
const MEMORY_S: f64 = 0.4;

/// Above this many calls a rank-second, the probes that parking needs would cost too much.
const HOTTEST: f64 = 12_000.0;

/// Fewer steps than this say nothing about a rate.
const FEWEST_STEPS: f64 = 3.0;

/// The running time of a frozen job is a difference of two that grow, and can seem to fall.
const ROUNDING_S: f64 = 1e-3;

/// Sums over a stretch of a job's running time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stretch {
    pub running_s: f64,
    cpu_s: f64,
    mpi_s: f64,
    parked_s: f64,
    calls: f64,
    /// As of the stretch's end.
    ranks: f64,
    calls_per_step: f64,
    pub exact: bool,
}

/// A job's progress as a fraction of its progress alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    pub value: f64,
    /// How far off it may be, since steps are counted whole.
    pub error: f64,
    /// What the calls alone say. Well above 1, the job is not doing what it did alone.
    pub by_calls: f64,
}

impl Stretch {
    /// `None` if the two are not of the same processes.
    pub fn between(old: &JobUsage, new: &JobUsage) -> Option<Self> {
        let calls = new.calls.checked_sub(old.calls)? as f64;
        (old.ranks == new.ranks && old.running_s <= new.running_s + ROUNDING_S).then(|| Self {
            running_s: (new.running_s - old.running_s).max(0.0),
            cpu_s: (new.cpu_s - old.cpu_s).max(0.0),
            mpi_s: (new.mpi_s - old.mpi_s).max(0.0),
            parked_s: (new.parked_s - old.parked_s).max(0.0),
            calls,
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
            ..later
        }
    }

    /// The cores that it would keep busy. A parked rank would spin.
    pub fn demand(&self) -> f64 {
        self.rate(self.cpu_s + self.parked_s)
    }

    /// The fraction of the cores' time that it spends waiting, or does not use at all.
    pub fn slack(&self, cores: u32) -> f64 {
        let waiting = self.rate(self.mpi_s) / self.ranks.max(1.0);
        waiting.max(1.0 - self.working_cores() / f64::from(cores.max(1)))
    }

    /// Whether it calls MPI too often to be parked. Shed probes and no estimate yet mean the same.
    pub fn is_hot(&self) -> bool {
        self.rate(self.calls) > HOTTEST * self.ranks
            || (!self.exact && self.calls == 0.0 && self.ranks > 0.0)
    }

    /// Calls are the best measure, where they are counted and frequent. Otherwise it is processor
    /// time outside MPI, which errs low: a rank that waits for a core inside MPI seems to spin.
    pub fn speed(&self, alone: &Self) -> Speed {
        let needed = alone.working_cores().max(f64::EPSILON);
        if !self.exact || alone.calls < FEWEST_STEPS * alone.calls_per_step {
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

/// The latest stretches. It forgets in whole halves, so that a change leaves no tail.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Window {
    older: Stretch,
    newer: Stretch,
}

impl Window {
    pub fn add(&mut self, stretch: Stretch) {
        if self.newer.running_s >= MEMORY_S {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer = self.newer.then(stretch);
    }

    pub fn sum(&self) -> Stretch {
        self.older.then(self.newer)
    }
}

//! What an observer's probes add to a look: exact times, and an answer where perf is not allowed.

use lockstep_abi::{Function, FunctionSet};

use crate::counters::RankClock;

/// Changes whenever a probe sees a call begin or end.
pub(crate) type CallProgress = (u64, bool);

#[derive(Clone, Debug)]
pub(crate) struct ProbeCounters {
    pub clock: RankClock,
    /// The functions whose every call is seen to begin, and has been since `steady_since`.
    pub counted: FunctionSet,
    /// Whether no call can be in progress that the probes do not know of.
    pub is_complete: bool,
    pub progress: CallProgress,
    /// On the rank's clock.
    pub steady_since: u64,
}

impl ProbeCounters {
    pub fn progress(clock: &RankClock) -> CallProgress {
        let block = clock.counters().block();
        (block.calls.get(), block.any_inside.is_running())
    }

    /// For how long no call has been seen to begin or end, unless one just has.
    pub fn steady_s(&self) -> Option<f64> {
        (Self::progress(&self.clock) == self.progress).then(|| self.age_s(self.steady_since))
    }

    /// The newest call that is certainly in progress, and for how long.
    pub fn call(&self) -> Option<(Function, f64)> {
        let mut calls = Vec::new();
        self.clock.counters().each_thread(|thread| {
            let function = Function::from_index(thread.block.function.get() as usize);
            calls.extend(function.map(|function| (thread.block.since.get(), function)));
        });
        let (since, function) = calls.into_iter().max()?;
        (since != 0 && self.is_complete).then(|| (function, self.age_s(since)))
    }

    fn age_s(&self, moment: u64) -> f64 {
        self.clock.read().now.saturating_sub(moment) as f64 / 1e9
    }
}

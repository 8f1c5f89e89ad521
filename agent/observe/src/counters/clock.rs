//! A rank's clock, which pauses while the rank is frozen, so that frozen time counts in no call.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lockstep_abi::{Function, Stopwatch};
use parking_lot::Mutex;

use super::source::CallCounters;
use crate::reading::{ClockReading, ParkingBudget, Pause};

/// The most freezes and parks that are buffered between two readings of the trace.
const MAX_PAUSES: usize = 1 << 14;

/// Times in here are by [`CallCounters::time`], except those of `parked`.
#[derive(Default)]
struct ClockState {
    stopped_at: Option<u64>,
    /// The rank's call count when its freeze was confirmed. It must not grow until the thaw.
    calls_when_frozen: Option<u64>,
    frozen_ns: u64,
    disturbed: bool,
    /// Runs on the rank's clock, so that a freeze during a park is not counted as parked time too.
    parked: Stopwatch,
    parking: Option<ParkingBudget>,
    parked_at: Option<u64>,
    /// The pauses that have ended and have not been read. `None` unless the rank is traced.
    pauses: Option<Vec<Pause>>,
}

impl ClockState {
    fn record(&mut self, pause: Pause) {
        if let Some(pauses) = self.pauses.as_mut().filter(|pauses| pauses.len() < MAX_PAUSES) {
            pauses.push(pause);
        }
    }
}

/// A rank's clock, which pauses while the rank is frozen. Its methods never block for long.
#[derive(Clone)]
pub struct RankClock {
    counters: Arc<dyn CallCounters>,
    state: Arc<Mutex<ClockState>>,
    /// The rank's number in its world, if its launcher gave it.
    pub(super) world_rank: Option<u32>,
}

impl RankClock {
    pub(crate) fn new(counters: Arc<dyn CallCounters>) -> Self {
        Self { counters, state: Arc::default(), world_rank: None }
    }

    pub(crate) fn of_rank(&self, world_rank: Option<u32>) -> Self {
        Self { world_rank, ..self.clone() }
    }

    pub(crate) fn counters(&self) -> &Arc<dyn CallCounters> {
        &self.counters
    }

    /// The number and the seconds of the rank's calls so far, for each function that is being counted.
    pub fn counted_calls(&self) -> BTreeMap<Function, (u64, f64)> {
        let counted = Function::all().filter(|&it| !self.counters.is_muted(it)).collect();
        let (now, mut sums) = (self.read().now, BTreeMap::<_, (u64, f64)>::new());
        self.counters.each_thread(|thread| {
            for (function, calls) in thread.calls(counted, now) {
                let sum = sums.entry(function).or_default();
                *sum = (sum.0.saturating_add(calls.calls), sum.1 + calls.time_ns as f64 / 1e9);
            }
        });
        sums
    }

    /// Call just after freezing the rank.
    pub fn stop(&self) {
        self.state.lock().stopped_at.get_or_insert_with(|| self.counters.time());
    }

    /// Call when the freeze is seen to have taken effect. If the rank keeps making calls after
    /// that, something has thawed it or moved it to another cgroup, and its figures become inexact.
    pub fn confirm_stop(&self) {
        let calls = || self.counters.block().calls.get();
        self.state.lock().calls_when_frozen.get_or_insert_with(calls);
    }

    /// Call just before thawing the rank. Does nothing if the clock is running.
    pub fn resume(&self) {
        self.restart(None);
    }

    /// Call instead of `resume` if another process thawed the rank `ago`; figures become inexact.
    pub fn was_resumed(&self, ago: Duration) {
        self.restart(Some(ago));
    }

    fn restart(&self, ago: Option<Duration>) {
        let mut state = self.state.lock();
        let Some(stopped_at) = state.stopped_at.take() else { return };
        let block = self.counters.block();
        // A signal stops threads one by one, so each thread may still have entered one more call.
        let has_run = |calls| block.calls.get().saturating_sub(calls) > block.threads.get();
        let has_run = state.calls_when_frozen.take().is_some_and(has_run);
        state.disturbed |= ago.is_some() || has_run;
        if block.finished_at.get() == 0 {
            let thawed_at =
                self.counters.time().saturating_sub(ago.unwrap_or_default().as_nanos() as u64);
            state.frozen_ns = state.frozen_ns.saturating_add(thawed_at.saturating_sub(stopped_at));
            block.frozen_ns.set(state.frozen_ns);
            state.record(Pause { is_park: false, time: stopped_at..thawed_at });
        }
    }

    /// Call if the rank has been frozen with this clock running; figures become inexact.
    pub(crate) fn mark_disturbed(&self) {
        self.state.lock().disturbed = true;
    }

    pub(super) fn set_parking(&self, budget: Option<ParkingBudget>) {
        self.state.lock().parking = budget;
    }

    pub(super) fn set_parked(&self, is_parked: bool) {
        let now = self.read().now;
        let (mut state, time) = (self.state.lock(), self.counters.time());
        if is_parked {
            state.parked.start(now);
            state.parked_at.get_or_insert(time);
        } else if let Some(parked_at) = state.parked_at.take() {
            state.parked.stop(now);
            state.record(Pause { is_park: true, time: parked_at..time });
        }
    }

    pub(super) fn record_pauses(&self) {
        self.state.lock().pauses.get_or_insert_default();
    }

    /// The pauses that have ended since the last call, and with `with_open` those in progress too.
    pub(super) fn take_pauses(&self, with_open: bool) -> Vec<Pause> {
        let (mut state, now) = (self.state.lock(), self.counters.time());
        let mut pauses = state.pauses.as_mut().map(std::mem::take).unwrap_or_default();
        if with_open {
            for (is_park, start) in [(false, state.stopped_at), (true, state.parked_at)] {
                pauses.extend(start.map(|start| Pause { is_park, time: start..now }));
            }
        }
        pauses
    }

    pub(crate) fn read(&self) -> ClockReading {
        let state = self.state.lock();
        let (time, finished_at) = (self.counters.time(), self.counters.block().finished_at.get());
        let stopped_at = state.stopped_at.filter(|_| finished_at == 0);
        let frozen_ns =
            state.frozen_ns.saturating_add(stopped_at.map_or(0, |at| time.saturating_sub(at)));
        let now =
            if finished_at == 0 { time.saturating_sub(frozen_ns) } else { finished_at.min(time) };
        ClockReading {
            now,
            frozen_ns,
            parked_ns: state.parked.read(now),
            parking: state.parking,
            is_frozen: stopped_at.is_some(),
            disturbed: state.disturbed,
        }
    }
}

impl fmt::Debug for RankClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.read().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shim::ShimCounters;

    #[test]
    fn a_rank_that_calls_while_it_should_be_frozen_is_not_exact() {
        let counters = ShimCounters::map(crate::fuzz::segment_file().into()).unwrap();
        let clock = RankClock::new(Arc::new(counters));
        let block = clock.counters().block();
        block.threads.set(1);
        let is_disturbed_by = |before, after| {
            clock.stop();
            block.calls.add(before);
            clock.confirm_stop();
            block.calls.add(after);
            clock.resume();
            clock.read().disturbed
        };
        assert_eq!([is_disturbed_by(50, 1), is_disturbed_by(0, 2)], [false, true]);
    }
}

//! The clock that a rank's times are taken from.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lockstep_abi::shim::Segment;
use lockstep_abi::{RankBlock, Stopwatch};
use lockstep_sys::clock::{kernel_monotonic_ns, monotonic_ns};
use parking_lot::Mutex;

use crate::counters::memory::Shared;
use crate::probe::RankLease;

/// The most freezes and parks that wait to be taken.
const MAX_PAUSES: usize = 1 << 14;

/// Where a rank's blocks are.
pub(crate) enum Source {
    Probes(Arc<RankLease>),
    Shim(Shared<Segment>),
}

impl Source {
    pub fn block(&self) -> &RankBlock {
        match self {
            Self::Probes(lease) => &lease.slot.block,
            Self::Shim(segment) => &segment.rank,
        }
    }

    /// The clock of its blocks, before frozen time is taken out.
    pub fn time(&self) -> u64 {
        match self {
            Self::Probes(_) => kernel_monotonic_ns(),
            Self::Shim(segment) => segment.clock.now(monotonic_ns),
        }
    }
}

#[derive(Default)]
struct State {
    stopped_at: Option<u64>,
    /// The calls that it had begun when its freeze was seen to have taken effect.
    calls_when_still: Option<u64>,
    frozen_ns: u64,
    disturbed: bool,
    /// On the rank's clock, so that a slice's end does not count twice.
    parked: Stopwatch,
    is_watched: bool,
    parked_at: Option<u64>,
    /// Those that have ended and have not been taken, if anybody wants them.
    pauses: Option<Vec<Pause>>,
}

impl State {
    fn note(&mut self, is_park: bool, start: u64, end: u64) {
        if let Some(pauses) = self.pauses.as_mut().filter(|pauses| pauses.len() < MAX_PAUSES) {
            pauses.push(Pause { is_park, start, end });
        }
    }
}

/// A freeze or a park, by [`Source::time`].
pub(crate) struct Pause {
    pub is_park: bool,
    pub start: u64,
    pub end: u64,
}

/// A moment in a rank's life.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    /// On the rank's clock, which also stops for good when the rank finishes.
    pub now: u64,
    pub frozen_ns: u64,
    pub parked_ns: u64,
    pub is_frozen: bool,
    pub is_watched: bool,
    /// Whether the rank has run without its clock having been corrected first.
    pub disturbed: bool,
}

/// A rank's clock, which stands still while the rank is frozen. Its methods never block for long.
#[derive(Clone)]
pub struct RankClock(Arc<(Source, Mutex<State>)>);

impl RankClock {
    pub(crate) fn new(source: Source) -> Self {
        Self(Arc::new((source, Mutex::default())))
    }

    pub(crate) fn source(&self) -> &Source {
        &self.0.0
    }

    /// Call just after freezing the rank.
    pub fn stop(&self) {
        self.0.1.lock().stopped_at.get_or_insert_with(|| self.source().time());
    }

    /// Call when the freeze is seen to have taken effect. If the rank goes on calling all the same,
    /// something has thawed it or moved it to another cgroup, and its figures become inexact.
    pub fn confirm_stop(&self) {
        self.0.1.lock().calls_when_still.get_or_insert_with(|| self.source().block().calls.get());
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
        let mut state = self.0.1.lock();
        let Some(stopped_at) = state.stopped_at.take() else { return };
        let block = self.source().block();
        // A signal stops threads one by one, so each may finish beginning a call.
        let has_run = |calls| block.calls.get().saturating_sub(calls) > block.threads.get();
        let has_run = state.calls_when_still.take().is_some_and(has_run);
        state.disturbed |= ago.is_some() || has_run;
        if block.finished_at.get() == 0 {
            let thawed_at =
                self.source().time().saturating_sub(ago.unwrap_or_default().as_nanos() as u64);
            state.frozen_ns = state.frozen_ns.saturating_add(thawed_at.saturating_sub(stopped_at));
            block.frozen_ns.set(state.frozen_ns);
            state.note(false, stopped_at, thawed_at);
        }
    }

    /// Call if the rank has been frozen with this clock running; figures become inexact.
    pub(crate) fn distrust(&self) {
        self.0.1.lock().disturbed = true;
    }

    pub(crate) fn set_watched(&self, is_watched: bool) {
        self.0.1.lock().is_watched = is_watched;
    }

    pub(crate) fn set_parked(&self, is_parked: bool) {
        let now = self.moment().now;
        let (mut state, time) = (self.0.1.lock(), self.source().time());
        if is_parked {
            state.parked.start(now);
            state.parked_at.get_or_insert(time);
        } else if let Some(parked_at) = state.parked_at.take() {
            state.parked.stop(now);
            state.note(true, parked_at, time);
        }
    }

    pub(crate) fn keep_pauses(&self) {
        self.0.1.lock().pauses.get_or_insert_default();
    }

    /// The pauses that have ended since the last call, and on request those that have not.
    pub(crate) fn take_pauses(&self, with_open: bool) -> Vec<Pause> {
        let (mut state, end) = (self.0.1.lock(), self.source().time());
        let mut pauses = state.pauses.as_mut().map(std::mem::take).unwrap_or_default();
        for (is_park, start) in [(false, state.stopped_at), (true, state.parked_at)] {
            pauses.extend(start.filter(|_| with_open).map(|start| Pause { is_park, start, end }));
        }
        pauses
    }

    pub(crate) fn moment(&self) -> Moment {
        let state = self.0.1.lock();
        let (time, finished_at) = (self.source().time(), self.source().block().finished_at.get());
        let stopped_at = state.stopped_at.filter(|_| finished_at == 0);
        let frozen_ns =
            state.frozen_ns.saturating_add(stopped_at.map_or(0, |at| time.saturating_sub(at)));
        let now =
            if finished_at == 0 { time.saturating_sub(frozen_ns) } else { finished_at.min(time) };
        Moment {
            now,
            frozen_ns,
            parked_ns: state.parked.read(now),
            is_watched: state.is_watched,
            is_frozen: stopped_at.is_some(),
            disturbed: state.disturbed,
        }
    }
}

impl fmt::Debug for RankClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.moment().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_calls_while_it_should_be_frozen_is_not_exact() {
        let segment = crate::shim::map_segment(crate::fuzz::segment_file().into()).unwrap();
        segment.rank.threads.set(1);
        let clock = RankClock::new(Source::Shim(segment));
        let is_disturbed_by = |before, after| {
            clock.stop();
            clock.source().block().calls.add(before);
            clock.confirm_stop();
            clock.source().block().calls.add(after);
            clock.resume();
            clock.moment().disturbed
        };
        assert_eq!([is_disturbed_by(50, 1), is_disturbed_by(0, 2)], [false, true]);
    }
}

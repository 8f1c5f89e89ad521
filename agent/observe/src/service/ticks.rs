//! When the event loop reads each rank, and when it runs the governors.

use std::time::Duration;

use lockstep_sys::clock::realtime_ns;
use tokio::time::Instant;

use super::rank::ObservedRank;

/// Ticks fall on multiples of this on the wall clock, so they coincide on all machines.
const TICK_NS: u64 = 62_500_000;
/// Shed probes come back for a window once a second. Most of the time no other tick is needed.
const TICKS_PER_WINDOW: u64 = 16;
/// How often the governors run while any rank is being sampled.
const TICKS_PER_DECISION: u64 = 4;

/// A time at which the event loop wakes up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LoopTick {
    pub at: Instant,
    /// The wall-clock time in units of [`TICK_NS`].
    number: u64,
}

impl LoopTick {
    /// The next tick that any of these ranks needs. It is at most a second away.
    pub fn next<'a>(ranks: impl Iterator<Item = &'a ObservedRank>) -> Self {
        let every = ranks.map(ticks_between_readings).min().unwrap_or(TICKS_PER_WINDOW);
        let now = realtime_ns();
        let number = (now / TICK_NS + 1).next_multiple_of(every);
        Self { at: Instant::now() + Duration::from_nanos(number * TICK_NS - now), number }
    }

    /// Whether this is the tick, once a second, at which shed probes may come back.
    pub fn opens_window(self) -> bool {
        self.number.is_multiple_of(TICKS_PER_WINDOW)
    }

    pub fn runs_governors<'a>(self, mut ranks: impl Iterator<Item = &'a ObservedRank>) -> bool {
        self.opens_window()
            || self.number.is_multiple_of(TICKS_PER_DECISION) && ranks.any(is_sampled)
    }

    pub fn reads(self, rank: &ObservedRank) -> bool {
        self.number.is_multiple_of(ticks_between_readings(rank))
    }
}

fn is_sampled(rank: &ObservedRank) -> bool {
    !rank.account.coverage.sampled.is_empty()
}

/// Always a power of two, so that the ticks of a slowly read rank are among a faster one's.
fn ticks_between_readings(rank: &ObservedRank) -> u64 {
    let most = if is_sampled(rank) { TICKS_PER_DECISION } else { TICKS_PER_WINDOW };
    if !rank.is_running() {
        most
    } else if rank.is_traced() {
        1
    } else {
        most.min(rank.account.phase_step_ns() / TICK_NS)
    }
}

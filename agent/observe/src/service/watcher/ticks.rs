//! What the watcher does as time passes.

use std::time::Duration;

use lockstep_sys::clock;
use tokio::time::Instant;

use super::Watcher;
use crate::account::rank::Rank;

/// Ticks fall on multiples of this on the wall clock, so they agree between machines.
const TICK_NS: u64 = 62_500_000;
/// Shed probes come back once a second. Most of the time no other tick is needed.
const TICKS_A_WINDOW: u64 = 16;
/// How often the governors run while a rank is being sampled.
const TICKS_A_DECISION: u64 = 4;

/// The most ticks that may pass between two looks at a rank. It is a power of two.
fn pace(rank: &Rank) -> u64 {
    let for_phases = if rank.is_running() { rank.phases.step_ns() / TICK_NS } else { u64::MAX };
    match rank.tracer {
        Some(_) if rank.is_running() => 1,
        _ if rank.coverage.sampled.is_empty() => for_phases.min(TICKS_A_WINDOW),
        _ => for_phases.min(TICKS_A_DECISION),
    }
}

impl Watcher {
    fn ranks(&self) -> impl Iterator<Item = &Rank> {
        self.processes.values().filter_map(|process| process.rank.as_ref().ok())
    }

    /// When the next tick is, and its number. An idle observer has none.
    pub(super) fn next_tick(&self) -> Option<(Instant, u64)> {
        let every = self.ranks().map(pace).min().unwrap_or(TICKS_A_WINDOW);
        let now = clock::realtime_ns();
        let number = (now / TICK_NS + 1).next_multiple_of(every);
        let at = Instant::now() + Duration::from_nanos(number * TICK_NS - now);
        (!self.jobs.is_empty()).then_some((at, number))
    }

    /// Slurm gives no warning of a thaw, so a rank's clock cannot be corrected for its freezes.
    fn note_suspensions(&self) {
        let running = self.processes.values().filter(|process| process.is_running());
        let suspended = running.filter(|process| process.identity.is_suspended());
        suspended.flat_map(|process| &process.rank).for_each(|rank| rank.clock.distrust());
    }

    pub(super) fn on_tick(&mut self, number: u64) {
        let window_due = number.is_multiple_of(TICKS_A_WINDOW);
        let is_sampling = self.ranks().any(|rank| !rank.coverage.sampled.is_empty());
        let decides = window_due || is_sampling && number.is_multiple_of(TICKS_A_DECISION);
        self.charge_jobs();
        if window_due {
            self.note_suspensions();
        }
        let is_due = |rank: &Rank| decides || number.is_multiple_of(pace(rank));
        let due = self.processes.values().filter(|it| it.rank.as_ref().is_ok_and(is_due));
        for pid in due.map(|process| process.pid).collect::<Vec<_>>() {
            self.update(pid, |process| match (&mut process.probing, &mut process.rank) {
                (Some(probing), Ok(rank)) if decides && rank.is_running() => {
                    probing.on_tick(rank, window_due)
                }
                (_, Ok(rank)) => drop(rank.advance()),
                (_, Err(_)) => {}
            });
        }
        self.jobs.expire(clock::monotonic_ns());
        if window_due && self.serves_node {
            self.watch_for_stalls();
        }
    }
}

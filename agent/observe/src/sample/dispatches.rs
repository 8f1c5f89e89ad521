//! What a thread's perf event costs each time that the thread gets a CPU.

/// A thread's event is given up once it costs more than this part of the time even while it is off.
const MOST_WHILE_OFF: u64 = 1000;
/// Requested samples are spread over this many dispatches, to fall anywhere in a short loop. They
/// must still come before the next request.
const SPREAD_DISPATCHES: u64 = 8;
const MAX_SPREAD_NS: u64 = 4_000_000;

#[derive(Clone, Copy)]
pub(super) enum EventState {
    /// The event's timer is set and cancelled at each dispatch.
    On,
    /// The kernel still switches the event's context with its thread.
    Off,
    /// The thread keeps its empty context, which the kernel visits while any thread has an event.
    Closed,
}

impl EventState {
    /// This many dispatches cost about as much as a sample.
    fn per_sample(self) -> u64 {
        match self {
            Self::On => 3,
            Self::Off => 15,
            Self::Closed => 40,
        }
    }

    /// The time that `dispatches` take from a thread, where one sample takes `sample_ns`.
    pub fn cost_ns(self, dispatches: u64, sample_ns: u64) -> u64 {
        dispatches * sample_ns / self.per_sample()
    }
}

/// The dispatches in `elapsed_ns` that cost as much as a sample every `period_ns`.
pub(super) fn affordable(elapsed_ns: u64, period_ns: u64) -> u64 {
    EventState::On.per_sample() * elapsed_ns / period_ns
}

/// Whether a thread cannot afford an event of its own at all.
pub(super) fn are_too_many(dispatches: u64, elapsed_ns: u64, sample_ns: u64) -> bool {
    EventState::Off.cost_ns(dispatches, sample_ns) > elapsed_ns / MOST_WHILE_OFF
}

/// The time over which to spread the samples that are requested of a thread.
pub(super) fn request_spread_ns(dispatches: u64, elapsed_ns: u64) -> u64 {
    MAX_SPREAD_NS.min(SPREAD_DISPATCHES * elapsed_ns / dispatches.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_is_off_or_closed_still_costs_its_thread() {
        assert_eq!(EventState::Off.cost_ns(25_000, 12_000), 20_000_000);
        assert_eq!(EventState::Closed.cost_ns(25_000, 12_000), 7_500_000);
    }

    #[test]
    fn affordable_dispatches_cost_as_much_as_the_samples() {
        let dispatches = affordable(1_000_000_000, 10_000_000);
        assert_eq!(EventState::On.cost_ns(dispatches, 12_000), 100 * 12_000);
    }

    #[test]
    fn dispatches_may_take_a_thousandth_of_the_time() {
        assert!(!are_too_many(1250, 1_000_000_000, 12_000));
        assert!(are_too_many(1251, 1_000_000_000, 12_000));
    }
}

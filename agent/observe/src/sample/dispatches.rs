//! What a thread's perf event costs each time that the thread gets a CPU.

/// A running event has its timer set and cancelled at each dispatch. This many of those cost about
/// as much as a sample.
const PER_SAMPLE: u64 = 3;
/// The same for an event that is off, whose context the kernel still switches with its thread.
const PER_SAMPLE_WHILE_OFF: u64 = 15;

/// The dispatches in `elapsed_ns` that cost as much as a sample every `period_ns`.
pub(super) fn affordable(elapsed_ns: u64, period_ns: u64) -> u64 {
    PER_SAMPLE * elapsed_ns / period_ns
}

/// The time that `dispatches` take from a thread, where one sample takes `sample_ns`.
pub(super) fn cost_ns(dispatches: u64, sample_ns: u64, is_event_off: bool) -> u64 {
    dispatches * sample_ns / if is_event_off { PER_SAMPLE_WHILE_OFF } else { PER_SAMPLE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_is_off_still_costs_its_thread() {
        assert_eq!(cost_ns(25_000, 12_000, true), 20_000_000);
    }

    #[test]
    fn affordable_dispatches_cost_as_much_as_the_samples() {
        let dispatches = affordable(1_000_000_000, 10_000_000);
        assert_eq!(cost_ns(dispatches, 12_000, false), 100 * 12_000);
    }
}

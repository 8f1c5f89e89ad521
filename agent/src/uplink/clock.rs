//! Estimates the offset of the controller's clock from the round trips of pings. No I/O.

use std::collections::VecDeque;
use std::time::Duration;

use lockstep_model::Time;

const SAMPLES: usize = 16;
/// Two quartz clocks are assumed to drift apart by at most one part in this many (50 ppm).
const DRIFT: u32 = 20_000;

/// One moment, as read on our clock and on the controller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ClockSample {
    pub(super) ours: Time,
    pub(super) theirs: Time,
    /// Half the round trip, since the ping may have arrived at any moment of that trip.
    error: Duration,
}

impl ClockSample {
    /// The largest possible error of this sample at `now`, drift included.
    pub(super) fn error_at(&self, now: Time) -> Duration {
        self.error + now.since(self.ours) / DRIFT
    }

    pub(super) fn to_theirs(self, time: Time) -> Time {
        Time((self.theirs + time.0).since(self.ours))
    }
}

#[derive(Default)]
pub(super) struct ControllerClock(VecDeque<ClockSample>);

impl ControllerClock {
    pub(super) fn record(&mut self, sent: Time, received: Time, now: Time) {
        let error = now.since(sent) / 2;
        self.0.push_back(ClockSample { ours: sent + error, theirs: received, error });
        self.0.drain(..self.0.len().saturating_sub(SAMPLES));
    }

    /// The sample with the smallest error. Load can only delay a ping, so the fastest is the best.
    pub(super) fn best(&self, now: Time) -> Option<ClockSample> {
        self.0.iter().copied().min_by_key(|sample| sample.error_at(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(us: u64) -> Time {
        Time(Duration::from_micros(us))
    }

    #[test]
    fn the_quickest_ping_counts_until_drift_outweighs_it() {
        let mut clock = ControllerClock::default();
        clock.record(at(1000), at(5_001_050), at(1100));
        clock.record(at(2000), at(5_002_050), at(6000));
        assert_eq!(clock.best(at(7000)).unwrap().to_theirs(at(7000)), at(5_007_000));
        clock.record(at(9_000_000), at(14_000_300), at(9_000_200));
        let best = clock.best(at(9_000_200)).unwrap();
        assert_eq!(best.to_theirs(at(9_000_200)), at(14_000_400));
    }
}

//! The controller's clock, as measured by pings. Pure.

use std::collections::VecDeque;
use std::time::Duration;

use lockstep_model::Time;

const SAMPLES: usize = 16;
/// Two quartz clocks are taken to drift apart by at most one part in this many.
const DRIFT: u32 = 20_000;

/// The same moment on both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Match {
    pub(super) ours: Time,
    pub(super) theirs: Time,
    /// Half the round trip: the ping may have been heard at any moment of it.
    error: Duration,
}

impl Match {
    /// The most by which it is off at `now`.
    pub(super) fn error_at(&self, now: Time) -> Duration {
        self.error + now.since(self.ours) / DRIFT
    }

    pub(super) fn to_theirs(self, time: Time) -> Time {
        Time((self.theirs + time.0).since(self.ours))
    }
}

#[derive(Default)]
pub(super) struct Clock(VecDeque<Match>);

impl Clock {
    pub(super) fn record(&mut self, sent: Time, heard: Time, now: Time) {
        let error = now.since(sent) / 2;
        self.0.push_back(Match { ours: sent + error, theirs: heard, error });
        self.0.drain(..self.0.len().saturating_sub(SAMPLES));
    }

    /// A busy machine delays most pings, and never hastens one.
    pub(super) fn best(&self, now: Time) -> Option<Match> {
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
        let mut clock = Clock::default();
        clock.record(at(1000), at(5_001_050), at(1100));
        clock.record(at(2000), at(5_002_050), at(6000));
        assert_eq!(clock.best(at(7000)).unwrap().to_theirs(at(7000)), at(5_007_000));
        clock.record(at(9_000_000), at(14_000_300), at(9_000_200));
        let best = clock.best(at(9_000_200)).unwrap();
        assert_eq!(best.to_theirs(at(9_000_200)), at(14_000_400));
    }
}

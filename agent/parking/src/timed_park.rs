//! Timed parks: freezes all of a node's ranks while they wait for ranks on other nodes.
//!
//! This node gets no wake-up when a remote rank calls MPI, so a timed park lasts for three quarters
//! of what the same wait took before.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_abi::CallState;
use lockstep_model::Time;

use crate::rule::{MAX_PARK, waits};

/// How long ranks run in a wait before a timed park: enough to send their data over a network.
const SEND_GRACE: Duration = Duration::from_micros(300);
/// Shorter waits are ignored: they are not worth a park, and do not predict the longer waits
/// between them.
const MIN_WAIT: Duration = Duration::from_millis(1);
/// After this many timed parks, the wait is measured again without one.
const PARKS_IN_A_ROW: u32 = 15;
/// One overlong wait may be caused by another job. This many in a row show that parking is only
/// delaying the ranks' work.
const MAX_OVERRUNS: u32 = 4;
/// After `MAX_OVERRUNS`, this many waits go without a timed park.
const PENALTY: u32 = 16;

#[derive(Clone, Copy, Default)]
struct WaitForecast {
    wait: Duration,
    parks_left: u32,
    overruns: u32,
    penalty: u32,
}

/// A period in which every rank on this node stays in a waiting call.
struct CommonWait {
    states: Vec<CallState>,
    began: Time,
    /// When the timed park ends, if this wait has one.
    wakes: Option<Time>,
}

/// The timed parks of one job on one node.
#[derive(Default)]
pub struct TimedParks {
    common_wait: Option<CommonWait>,
    /// Keyed by the MPI function that the first rank is in.
    forecasts: HashMap<&'static str, WaitForecast>,
}

fn call_of(states: &[CallState]) -> Option<&'static str> {
    let all_wait = states.iter().all(|it| it.inside.is_some_and(waits));
    states.first().filter(|_| all_wait)?.inside.map(|function| function.stem())
}

impl TimedParks {
    /// Forgets the wait in progress, whose length will say nothing.
    pub fn pause(&mut self) {
        self.common_wait = None;
    }

    /// Returns whether all ranks should be parked now, and when to check again.
    pub fn check(&mut self, now: Time, states: &[CallState]) -> (bool, Option<Time>) {
        if let Some(over) = self.common_wait.take_if(|common_wait| common_wait.states != states) {
            self.learn(&over, now.since(over.began));
        }
        let Some(call) = call_of(states) else { return (false, None) };
        let common_wait = self.common_wait.get_or_insert_with(|| {
            let forecast = self.forecasts.get(call).filter(|forecast| forecast.parks_left > 0);
            let wakes = forecast.map(|forecast| now + (forecast.wait * 3 / 4).min(MAX_PARK));
            CommonWait { states: states.into(), began: now, wakes }
        });
        match common_wait.wakes {
            _ if now < common_wait.began + SEND_GRACE => {
                (false, Some(common_wait.began + SEND_GRACE))
            }
            Some(wakes) if now < wakes => (true, Some(wakes)),
            // This node gets no wake-up when the wait ends, so poll for the end.
            _ => (false, Some(now + (now.since(common_wait.began) / 12).max(SEND_GRACE))),
        }
    }

    fn learn(&mut self, common_wait: &CommonWait, lasted: Duration) {
        let Some(call) = call_of(&common_wait.states).filter(|_| lasted >= MIN_WAIT) else {
            return;
        };
        let forecast = self.forecasts.entry(call).or_default();
        if common_wait.wakes.is_none() {
            match forecast.penalty.checked_sub(1) {
                Some(left) => forecast.penalty = left,
                None => {
                    *forecast = WaitForecast {
                        wait: lasted,
                        parks_left: PARKS_IN_A_ROW,
                        ..WaitForecast::default()
                    }
                }
            }
            return;
        }
        // A wait that a park made much longer was probably work, such as a large transfer.
        forecast.overruns = if lasted > forecast.wait * 3 / 2 { forecast.overruns + 1 } else { 0 };
        forecast.wait = forecast.wait.min(lasted);
        forecast.parks_left -= 1;
        if forecast.overruns == MAX_OVERRUNS {
            (forecast.parks_left, forecast.penalty) = (0, PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_abi::Function;

    use super::*;

    /// Simulates `calls` calls, and returns the milliseconds parked in each. A call ends when
    /// `is_over(elapsed_us, worked_us)`.
    fn parked_ms(calls: u64, is_over: impl Fn(u64, u64) -> bool) -> Vec<u64> {
        let (mut timed_parks, mut now) = (TimedParks::default(), Time::default());
        let call = |calls| {
            let call = CallState { calls, inside: Function::from_stem("Allreduce"), polls: 0 };
            let (mut elapsed_us, mut parked_us) = (0, 0);
            loop {
                let is_timed_park = timed_parks.check(now, &[call]).0;
                if !is_timed_park && is_over(elapsed_us, elapsed_us - parked_us) {
                    break parked_us / 1000;
                }
                (elapsed_us, parked_us) =
                    (elapsed_us + 100, parked_us + if is_timed_park { 100 } else { 0 });
                now = now + Duration::from_micros(100);
            }
        };
        (0..calls).map(call).collect()
    }

    #[test]
    fn most_of_a_steady_wait_is_parked_and_it_is_measured_again() {
        let timed_parks = parked_ms(18, |elapsed_us, _| elapsed_us >= 16_000);
        assert_eq!(timed_parks, [&[0][..], &[11; 15], &[0, 11]].concat());
    }

    #[test]
    fn timed_parks_stop_when_they_only_delay_work() {
        let timed_parks = parked_ms(18, |_, worked_us| worked_us >= 16_000);
        assert_eq!(timed_parks, [&[0][..], &[11; 4], &[0; 13]].concat());
    }
}

//! Timed parks: freezes all of a node's ranks while they wait for ranks on other nodes. Pure.
//!
//! This node gets no wake-up when a remote rank calls MPI, so a timed park lasts for three quarters
//! of what the same wait took before.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_model::Time;
use lockstep_observe::Glimpse;

use super::rule::{LONGEST_PARK, waits};

/// How long ranks run in a wait before a timed park: enough to send their data over a network.
const GRACE: Duration = Duration::from_micros(300);
/// Shorter waits are ignored: they are not worth a park, and do not predict the longer waits
/// between them.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// After this many timed parks, the wait is measured again without one.
const NAPS_IN_A_ROW: u32 = 15;
/// One overlong wait may be caused by another job. This many in a row show that parking is only
/// delaying the ranks' work.
const MOST_OVERRUNS: u32 = 4;
/// After `MAX_OVERRUNS`, this many waits go without a timed park.
const PENALTY: u32 = 16;

#[derive(Clone, Copy, Default)]
struct Forecast {
    wait: Duration,
    naps_left: u32,
    overruns: u32,
    penalty: u32,
}

/// A period in which every rank on this node stays in a waiting call.
struct Lull {
    glimpses: Vec<Glimpse>,
    began: Time,
    /// When the timed park ends, if this wait has one.
    wakes: Option<Time>,
}

#[derive(Default)]
pub(super) struct Naps {
    lull: Option<Lull>,
    /// Keyed by the MPI function that the first rank is in.
    forecasts: HashMap<&'static str, Forecast>,
}

fn call_of(glimpses: &[Glimpse]) -> Option<&'static str> {
    let all_wait = glimpses.iter().all(|it| it.is_clear && it.inside.is_some_and(waits));
    glimpses.first().filter(|_| all_wait)?.inside.map(|function| function.stem())
}

impl Naps {
    /// Returns whether all ranks should be parked now, and when to check again.
    pub(super) fn look(&mut self, now: Time, glimpses: &[Glimpse]) -> (bool, Option<Time>) {
        if let Some(over) = self.lull.take_if(|lull| lull.glimpses != glimpses) {
            self.learn(&over, now.since(over.began));
        }
        let Some(call) = call_of(glimpses) else { return (false, None) };
        let lull = self.lull.get_or_insert_with(|| {
            let forecast = self.forecasts.get(call).filter(|forecast| forecast.naps_left > 0);
            let wakes = forecast.map(|forecast| now + (forecast.wait * 3 / 4).min(LONGEST_PARK));
            Lull { glimpses: glimpses.into(), began: now, wakes }
        });
        match lull.wakes {
            _ if now < lull.began + GRACE => (false, Some(lull.began + GRACE)),
            Some(wakes) if now < wakes => (true, Some(wakes)),
            // The end of a wait causes no wake-up either, so poll for it.
            _ => (false, Some(now + (now.since(lull.began) / 12).max(GRACE))),
        }
    }

    fn learn(&mut self, lull: &Lull, lasted: Duration) {
        let Some(call) = call_of(&lull.glimpses).filter(|_| lasted >= SHORTEST_WAIT) else {
            return;
        };
        let forecast = self.forecasts.entry(call).or_default();
        if lull.wakes.is_none() {
            match forecast.penalty.checked_sub(1) {
                Some(left) => forecast.penalty = left,
                None => {
                    *forecast =
                        Forecast { wait: lasted, naps_left: NAPS_IN_A_ROW, ..Forecast::default() }
                }
            }
            return;
        }
        // A wait that a park made much longer was probably work, such as a large transfer.
        forecast.overruns = if lasted > forecast.wait * 3 / 2 { forecast.overruns + 1 } else { 0 };
        forecast.wait = forecast.wait.min(lasted);
        forecast.naps_left -= 1;
        if forecast.overruns == MOST_OVERRUNS {
            (forecast.naps_left, forecast.penalty) = (0, PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_abi::Function;

    use super::*;

    /// Simulates `calls` calls, and returns the milliseconds parked in each. A call ends when
    /// `is_over(elapsed_us, worked_us)`.
    fn napped(calls: u64, is_over: impl Fn(u64, u64) -> bool) -> Vec<u64> {
        let (mut naps, mut now) = (Naps::default(), Time::default());
        let call = |calls| {
            let glimpse =
                Glimpse { calls, inside: Function::from_stem("Allreduce"), is_clear: true };
            let (mut elapsed_us, mut napped_us) = (0, 0);
            loop {
                let is_napping = naps.look(now, &[glimpse]).0;
                if !is_napping && is_over(elapsed_us, elapsed_us - napped_us) {
                    break napped_us / 1000;
                }
                (elapsed_us, napped_us) =
                    (elapsed_us + 100, napped_us + if is_napping { 100 } else { 0 });
                now = now + Duration::from_micros(100);
            }
        };
        (0..calls).map(call).collect()
    }

    #[test]
    fn most_of_a_steady_wait_is_napped_and_it_is_measured_again() {
        let naps = napped(18, |elapsed_us, _| elapsed_us >= 16_000);
        assert_eq!(naps, [&[0][..], &[11; 15], &[0, 11]].concat());
    }

    #[test]
    fn naps_stop_when_they_only_put_work_off() {
        let naps = napped(18, |_, worked_us| worked_us >= 16_000);
        assert_eq!(naps, [&[0][..], &[11; 4], &[0; 13]].concat());
    }
}

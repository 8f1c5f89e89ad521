//! Sums one thread's calls and time by function. The totals never decrease.
//!
//! A function with probes is timed by them. The rest of each interval is divided between the
//! program and the sampled functions in the ratio of the samples.

use std::collections::BTreeMap;

use lockstep_abi::{Addressee, CallSiteKey, Function, FunctionSet};

use super::bounded::room_for;
use super::estimate::{ProbeWindow, ShedInterval, Unseen, WindowEvidence};
use crate::reading::{CallReading, PlaceWeights, SampleReading, StackPlace};

/// One function's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct FunctionAccount {
    /// The latest reading of what the source has counted.
    pub seen: CallReading,
    /// Probed time plus sampled time.
    pub time_ns: u64,
    /// The estimate of the calls that were made while the probes were shed.
    pub unseen: Unseen,
    /// Whether some of `time_ns` comes from samples.
    pub estimated: bool,
    /// Whether the function was shed, and too few windows have measured the thread since.
    lacks_evidence: bool,
}

impl FunctionAccount {
    /// Whether only a lower bound can be given for the number of calls.
    pub fn is_lower_bound(&self) -> bool {
        self.seen.calls == 0 || self.lacks_evidence || !self.unseen.is_narrow(self.seen.calls)
    }

    fn merge(&mut self, other: &Self) {
        self.seen.calls = self.seen.calls.saturating_add(other.seen.calls);
        self.seen.bytes = self.seen.bytes.saturating_add(other.seen.bytes);
        self.seen.sized = self.seen.sized.saturating_add(other.seen.sized);
        self.seen.untimed = self.seen.untimed.saturating_add(other.seen.untimed);
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        self.unseen = self.unseen + other.unseen;
        self.seen.in_progress |= other.seen.in_progress;
        self.estimated |= other.estimated;
        self.lacks_evidence |= other.lacks_evidence;
    }
}

/// The functions of a rank that the probes do not fully measure at the moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Coverage {
    /// Functions whose time comes from the sampler. The other two sets are part of this one.
    pub sampled: FunctionSet,
    /// Functions whose probes are removed until the next window, so their calls are not counted.
    pub shed: FunctionSet,
    /// Functions that never get probes.
    pub unprobed: FunctionSet,
}

#[derive(Debug, Default)]
pub(super) struct ThreadAccount {
    pub functions: BTreeMap<Function, FunctionAccount>,
    /// The estimate of the messages that were sent while the probes were shed.
    pub unseen_messages: BTreeMap<Addressee, Unseen>,
    /// Nanoseconds in sampled functions, by call site.
    pub sampled_sites: BTreeMap<CallSiteKey, u64>,
    /// Time outside probed calls that has not been divided yet, because no sample has arrived.
    unsampled_ns: u64,
    /// The part of `unsampled_ns` in which probes were shed and the thread was not in the run queue.
    unsampled_shed_ns: u64,
    /// The fractions by which time outside probed calls was last divided.
    shares: PlaceWeights,
    /// The time with probes shed since the last window.
    shed_interval: ShedInterval,
    last_window: Option<ProbeWindow>,
    /// How many windows have measured the work between calls.
    measured_windows: u32,
}

impl ThreadAccount {
    /// Adds readings taken `elapsed_ns` after the previous ones. Returns the added time in MPI.
    pub fn advance(
        &mut self,
        elapsed_ns: u64,
        readings: &[(Function, CallReading)],
        coverage: Coverage,
        samples: &SampleReading,
    ) -> u64 {
        let mut probed_ns = 0_u64;
        for &(function, mut reading) in readings {
            let entry = self.functions.entry(function).or_default();
            if coverage.sampled.contains(function) {
                entry.estimated = true;
                entry.lacks_evidence |= coverage.shed.contains(function)
                    && !WindowEvidence::suffices(self.measured_windows, function);
            } else {
                reading.time_ns = reading.time_ns.max(entry.seen.time_ns);
                entry.time_ns = entry.time_ns.saturating_add(reading.time_ns - entry.seen.time_ns);
                probed_ns = probed_ns.saturating_add(reading.time_ns - entry.seen.time_ns);
            }
            entry.seen = reading;
        }
        if coverage.sampled.is_empty() {
            return probed_ns;
        }
        for &(caller, time_ns) in &samples.callers {
            if coverage.sampled.contains(caller.function)
                && let Some(sum) = room_for(&mut self.sampled_sites, caller)
            {
                *sum += time_ns;
            }
        }
        let rest = elapsed_ns.saturating_sub(probed_ns);
        self.unsampled_ns += rest;
        if !coverage.shed.is_empty() {
            let awake_ns = elapsed_ns.saturating_sub(samples.queued_ns);
            self.unsampled_shed_ns +=
                (rest as f64 * awake_ns as f64 / elapsed_ns.max(1) as f64) as u64;
            self.shed_interval.shed = self.shed_interval.shed | coverage.shed;
            self.shed_interval.elapsed_ns += awake_ns;
        }
        let Some(shares) = shares(&samples.profile, coverage.sampled) else { return probed_ns };
        self.shares = shares;
        probed_ns + self.divide_unsampled()
    }

    /// Divides the pending time by the latest samples' shares. Returns the part that went to MPI.
    pub fn divide_unsampled(&mut self) -> u64 {
        let time = std::mem::take(&mut self.unsampled_ns) as f64;
        let shed_time = std::mem::take(&mut self.unsampled_shed_ns) as f64;
        self.shed_interval.useful_ns += (shed_time * self.useful_share()) as u64;
        for (place, share) in &self.shares {
            if let StackPlace::Call(function) = place {
                let entry = self.functions.entry(*function).or_default();
                entry.time_ns += (time * share) as u64;
                entry.estimated = true;
                *self.shed_interval.inside_ns.entry(*function).or_default() +=
                    (shed_time * share) as u64;
            }
        }
        (time * (1.0 - self.useful_share())) as u64
    }

    /// The fraction of the latest time outside probed calls that was spent in the program's code.
    pub fn useful_share(&self) -> f64 {
        if self.shares.is_empty() {
            1.0
        } else {
            self.shares.get(&StackPlace::Program).copied().unwrap_or(0.0)
        }
    }

    /// Estimates the calls made while probes were shed, from the windows before and after that
    /// interval. `window` is the one after, which has just closed, or `None` if none will come.
    pub fn settle(&mut self, window: Option<ProbeWindow>) {
        let interval = std::mem::take(&mut self.shed_interval);
        let before = self.last_window.take();
        if !interval.shed.is_empty() {
            let evidence = WindowEvidence::new(before.as_ref(), &interval, window.as_ref());
            self.measured_windows += evidence.newly_measured;
            for (&function, entry) in &mut self.functions {
                if interval.shed.contains(function) {
                    entry.unseen = entry.unseen + evidence.calls(function);
                    entry.lacks_evidence =
                        !WindowEvidence::suffices(self.measured_windows, function);
                }
            }
            for (addressee, more) in evidence.messages() {
                if let Some(unseen) = room_for(&mut self.unseen_messages, addressee) {
                    *unseen = *unseen + more;
                }
            }
        }
        self.last_window = window.or(before);
    }

    pub fn merge_into(&self, sums: &mut BTreeMap<Function, FunctionAccount>) {
        for (&function, entry) in &self.functions {
            sums.entry(function).or_default().merge(entry);
        }
    }
}

/// How the time outside probed calls is divided, as fractions. `None` if no sample fell in it.
fn shares(profile: &PlaceWeights, sampled: FunctionSet) -> Option<PlaceWeights> {
    let mut shares = profile.clone();
    shares.retain(|place, weight| {
        *weight > 0.0
            && !matches!(place, StackPlace::Call(function) if !sampled.contains(*function))
    });
    let total: f64 = shares.values().sum();
    for weight in shares.values_mut() {
        *weight /= total;
    }
    (total > 0.0).then_some(shares)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn function(stem: &str) -> Function {
        Function::from_stem(stem).unwrap()
    }

    fn reading(stem: &str, calls: u64, time_ns: u64) -> (Function, CallReading) {
        (function(stem), CallReading { calls, time_ns, ..CallReading::default() })
    }

    #[test]
    fn time_never_falls() {
        let mut account = ThreadAccount::default();
        let mut advance = |time| {
            let readings = [reading("Recv", 1, time)];
            account.advance(100, &readings, Coverage::default(), &SampleReading::default())
        };
        assert_eq!([advance(50), advance(48), advance(70)], [50, 0, 20]);
    }

    #[test]
    fn samples_divide_only_the_time_that_probes_did_not_see() {
        let hot = [function("Test")].into_iter().collect();
        let coverage = Coverage { sampled: hot, shed: hot, ..Coverage::default() };
        let readings = [reading("Barrier", 1, 400), reading("Test", 9, 12345)];
        let mut account = ThreadAccount::default();
        assert_eq!(account.advance(1000, &readings, coverage, &SampleReading::default()), 400);

        let call = |stem| StackPlace::Call(function(stem));
        let profile = [(StackPlace::Program, 1.0), (call("Test"), 3.0), (call("Barrier"), 4.0)];
        let samples = SampleReading { profile: profile.into(), ..SampleReading::default() };
        assert_eq!(account.advance(200, &readings, coverage, &samples), 600);
        let (test, barrier) =
            (account.functions[&function("Test")], account.functions[&function("Barrier")]);
        assert_eq!((test.time_ns, test.estimated), (600, true));
        assert_eq!((barrier.time_ns, barrier.estimated), (400, false));
    }

    #[test]
    fn a_shed_count_is_a_lower_bound_until_windows_say_more() {
        let hot = [function("Send")].into_iter().collect();
        let coverage = Coverage { sampled: hot, shed: hot, ..Coverage::default() };
        let readings = [reading("Barrier", 1, 400), reading("Send", 5000, 9)];
        let mut account = ThreadAccount::default();
        account.advance(1000, &readings, coverage, &SampleReading::default());
        let bounds = |account: &ThreadAccount| {
            ["Send", "Barrier"].map(|stem| account.functions[&function(stem)].is_lower_bound())
        };
        assert_eq!(bounds(&account), [true, false]);
        account.settle(None);
        assert_eq!(bounds(&account), [true, false]);
    }
}

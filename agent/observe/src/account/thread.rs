//! Turns readings of a thread's block, and samples of its stack, into totals that never fall. Pure.

use std::collections::BTreeMap;

use lockstep_abi::{Addressee, CallSiteKey, Function, FunctionSet, Tally};

use crate::account::detail::room_for;
use crate::account::estimate::{ProbeWindow, ShedInterval, Unseen, WindowEvidence};

/// A [`Tally`] at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CallReading {
    pub calls: u64,
    pub time_ns: u64,
    pub bytes: u64,
    pub sized: u64,
    pub untimed: u64,
    pub in_progress: bool,
}

impl CallReading {
    /// `None` for a function that was never called.
    pub fn of(tally: &Tally, now: u64) -> Option<Self> {
        // The count is written first and read first, so sizes lag it by one call at most.
        let calls = tally.calls.get();
        (calls > 0).then(|| Self {
            calls,
            in_progress: tally.time.is_running(),
            time_ns: tally.time.read(now),
            sized: tally.sized.get(),
            bytes: tally.bytes.get(),
            untimed: tally.untimed.get(),
        })
    }
}

/// Where a thread was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StackPlace {
    /// In its own work.
    Program,
    /// In this outermost call.
    Call(Function),
    /// In MPI, in a call that the stack did not reveal.
    Library,
}

/// How a stretch of time was divided between places, in any unit.
pub(crate) type PlaceWeights = BTreeMap<StackPlace, f64>;

/// What the sampler knows of a stretch.
#[derive(Debug, Default)]
pub(crate) struct SampleReading {
    pub profile: PlaceWeights,
    /// Nanoseconds in calls, by where they came from.
    pub callers: Vec<(CallSiteKey, u64)>,
    /// Time in which the thread could run and had no CPU.
    pub queued_ns: u64,
}

/// One function's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    pub seen: CallReading,
    pub time_ns: u64,
    pub unseen: Unseen,
    /// Whether some of its time comes from samples.
    pub estimated: bool,
    /// Whether it was shed, and too few windows have measured the thread since.
    lacks_evidence: bool,
}

impl Entry {
    /// Whether only a lower bound can be given for its count.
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

/// Which functions the probes cannot speak for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Coverage {
    /// Their time comes from the sampler.
    pub sampled: FunctionSet,
    /// Their calls are not counted either, until the next window.
    pub shed: FunctionSet,
    /// They never have probes.
    pub unprobed: FunctionSet,
}

#[derive(Debug, Default)]
pub(crate) struct ThreadAccount {
    pub entries: BTreeMap<Function, Entry>,
    pub unseen_messages: BTreeMap<Addressee, Unseen>,
    /// Nanoseconds that samples found in functions that the probes do not time.
    pub sampled_sites: BTreeMap<CallSiteKey, u64>,
    /// Time outside probed calls that waits for samples, and the part of it with probes shed.
    unsampled_ns: u64,
    unsampled_shed_ns: u64,
    /// The latest division of such time, in fractions.
    shares: PlaceWeights,
    /// The time since the last window.
    stretch: ShedInterval,
    last_window: Option<ProbeWindow>,
    /// How many windows have measured the work between calls.
    measured_windows: u32,
}

impl ThreadAccount {
    /// Takes in the block as it is `elapsed_ns` after the last time. Returns the new time in MPI.
    pub fn advance(
        &mut self,
        elapsed_ns: u64,
        readings: impl Iterator<Item = (Function, CallReading)>,
        coverage: Coverage,
        sampled: &SampleReading,
    ) -> u64 {
        let mut probed_ns = 0_u64;
        for (function, mut reading) in readings {
            let entry = self.entries.entry(function).or_default();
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
        for &(caller, time_ns) in &sampled.callers {
            if coverage.sampled.contains(caller.function)
                && let Some(sum) = room_for(&mut self.sampled_sites, caller)
            {
                *sum += time_ns;
            }
        }
        let rest = elapsed_ns.saturating_sub(probed_ns);
        self.unsampled_ns += rest;
        if !coverage.shed.is_empty() {
            let awake_ns = elapsed_ns.saturating_sub(sampled.queued_ns);
            self.unsampled_shed_ns +=
                (rest as f64 * awake_ns as f64 / elapsed_ns.max(1) as f64) as u64;
            self.stretch.shed = self.stretch.shed | coverage.shed;
            self.stretch.elapsed_ns += awake_ns;
        }
        let Some(shares) = shares(&sampled.profile, coverage.sampled) else { return probed_ns };
        self.shares = shares;
        probed_ns + self.divide_unsampled()
    }

    /// Divides the time that waits for samples as the last was divided. Returns the part in MPI.
    pub fn divide_unsampled(&mut self) -> u64 {
        let time = std::mem::take(&mut self.unsampled_ns) as f64;
        let shed_time = std::mem::take(&mut self.unsampled_shed_ns) as f64;
        self.stretch.useful_ns += (shed_time * self.useful_share()) as u64;
        for (place, share) in &self.shares {
            if let StackPlace::Call(function) = place {
                let entry = self.entries.entry(*function).or_default();
                entry.time_ns += (time * share) as u64;
                entry.estimated = true;
                *self.stretch.inside_ns.entry(*function).or_default() += (shed_time * share) as u64;
            }
        }
        (time * (1.0 - self.useful_share())) as u64
    }

    /// The part of the latest time outside probed calls that was the program's own.
    pub fn useful_share(&self) -> f64 {
        if self.shares.is_empty() {
            1.0
        } else {
            self.shares.get(&StackPlace::Program).copied().unwrap_or(0.0)
        }
    }

    /// Estimates the calls since the last window, from that one and the one that has just ended.
    pub fn settle(&mut self, window: Option<ProbeWindow>) {
        let stretch = std::mem::take(&mut self.stretch);
        let before = self.last_window.take();
        if !stretch.shed.is_empty() {
            let evidence = WindowEvidence::new(before.as_ref(), &stretch, window.as_ref());
            self.measured_windows += evidence.newly_measured;
            for (&function, entry) in &mut self.entries {
                if stretch.shed.contains(function) {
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

    pub fn merge_into(&self, entries: &mut BTreeMap<Function, Entry>) {
        for (&function, entry) in &self.entries {
            entries.entry(function).or_default().merge(entry);
        }
    }
}

/// Fractions of the time outside probed calls. `None` if the profile says nothing about that time.
fn shares(profile: &PlaceWeights, sampled: FunctionSet) -> Option<PlaceWeights> {
    let mut shares = profile.clone();
    shares.retain(|place, weight| {
        *weight > 0.0
            && !matches!(place, StackPlace::Call(function) if !sampled.contains(*function))
    });
    let total: f64 = shares.values().sum();
    shares.values_mut().for_each(|weight| *weight /= total);
    (total > 0.0).then_some(shares)
}

/// The time in which any thread was in MPI, given each thread's, over one stretch.
///
/// `measured` is the blocks' own union. It misses sampled time, for which threads are taken to be
/// independent, and a race between threads can spoil it, so it is held between the sure bounds.
pub(crate) fn union(threads: &[u64], elapsed_ns: u64, measured: Option<u64>) -> u64 {
    let longest = threads.iter().copied().max().unwrap_or(0);
    let sum = threads.iter().fold(0_u64, |sum, &time| sum.saturating_add(time));
    let independent = || {
        let outside = |&time: &u64| (1.0 - time as f64 / elapsed_ns.max(1) as f64).max(0.0);
        (elapsed_ns as f64 * (1.0 - threads.iter().map(outside).product::<f64>())) as u64
    };
    measured.unwrap_or_else(independent).clamp(longest, sum)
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
            account.advance(
                100,
                [reading("Recv", 1, time)].into_iter(),
                Coverage::default(),
                &SampleReading::default(),
            )
        };
        assert_eq!([advance(50), advance(48), advance(70)], [50, 0, 20]);
    }

    #[test]
    fn samples_divide_only_the_time_that_probes_did_not_see() {
        let hot = [function("Test")].into_iter().collect();
        let coverage = Coverage { sampled: hot, shed: hot, ..Coverage::default() };
        let readings = || [reading("Barrier", 1, 400), reading("Test", 9, 12345)].into_iter();
        let mut account = ThreadAccount::default();
        assert_eq!(account.advance(1000, readings(), coverage, &SampleReading::default()), 400);

        let call = |stem| StackPlace::Call(function(stem));
        let profile =
            [(StackPlace::Program, 1.0), (call("Test"), 3.0), (call("Barrier"), 4.0)].into();
        assert_eq!(
            account.advance(
                200,
                readings(),
                coverage,
                &SampleReading { profile, ..SampleReading::default() }
            ),
            600
        );
        let (test, barrier) =
            (account.entries[&function("Test")], account.entries[&function("Barrier")]);
        assert_eq!((test.time_ns, test.estimated), (600, true));
        assert_eq!((barrier.time_ns, barrier.estimated), (400, false));
    }

    #[test]
    fn a_shed_count_is_a_lower_bound_until_windows_say_more() {
        let hot = [function("Send")].into_iter().collect();
        let coverage = Coverage { sampled: hot, shed: hot, ..Coverage::default() };
        let readings = [reading("Barrier", 1, 400), reading("Send", 5000, 9)].into_iter();
        let mut account = ThreadAccount::default();
        account.advance(1000, readings, coverage, &SampleReading::default());
        let bounds = |account: &ThreadAccount| {
            ["Send", "Barrier"].map(|stem| account.entries[&function(stem)].is_lower_bound())
        };
        assert_eq!(bounds(&account), [true, false]);
        account.settle(None);
        assert_eq!(bounds(&account), [true, false]);
    }

    #[test]
    fn a_union_lies_between_the_longest_thread_and_the_sum() {
        assert_eq!(union(&[30], 100, Some(99)), 30);
        assert_eq!(union(&[30, 40], 100, Some(50)), 50);
        assert_eq!(union(&[30, 40], 100, Some(0)), 40);
        assert_eq!(union(&[50, 50], 100, None), 75);
    }
}

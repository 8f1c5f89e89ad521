//! Measures a job's progress by the calls that its probes count one by one.

use std::collections::BTreeMap;

use lockstep_abi::{CallKind, Function};
use lockstep_model::{JobUsage, Time};
use lockstep_observe::RankClock;

/// The most ranks that are read. Ranks that wait for each other advance together.
const MAX_RANKS: usize = 8;

/// Sums over a job's ranks, for the functions that have had probes from one reading to the next and
/// are rare enough for parking. Polls are left out: a rank that is held up polls more often.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct SteadyCalls {
    pub(super) count: u64,
    pub(super) time_s: f64,
    /// About how many of them one step of the program makes.
    pub(super) per_step: u32,
    /// How often the counted functions have changed. Rates before and after that do not compare.
    pub(super) changes: u32,
}

/// By rank and function.
type CallCounts = BTreeMap<(u32, Function), (u64, f64)>;

#[derive(Default)]
pub(super) struct ProgressMeter {
    last: (Time, CallCounts),
    /// The steady calls so far.
    sums: CallCounts,
    changes: u32,
}

impl ProgressMeter {
    /// The steady calls up to `now`, of the ranks with these pids.
    pub(super) fn read(&mut self, now: Time, ranks: &[(u32, &RankClock)]) -> SteadyCalls {
        let read = ranks.iter().step_by(ranks.len().div_ceil(MAX_RANKS).max(1));
        let scale = ranks.len() as f64 / read.len().max(1) as f64;
        let counts = read.flat_map(|&(pid, clock)| {
            clock.counted_calls().into_iter().map(move |(function, it)| ((pid, function), it))
        });
        self.sums.retain(|(pid, _), _| ranks.iter().any(|(other, _)| other == pid));
        let SteadyCalls { count, time_s, per_step, changes } = self.add(now, counts.collect());
        let scaled = |count: u64| (count as f64 * scale) as u64;
        SteadyCalls {
            count: scaled(count),
            time_s: time_s * scale,
            per_step: scaled(per_step.into()) as u32,
            changes,
        }
    }

    fn add(&mut self, now: Time, counts: CallCounts) -> SteadyCalls {
        let (then, before) = std::mem::replace(&mut self.last, (now, counts));
        let most = JobUsage::MAX_CALL_RATE * now.since(then).as_secs_f64();
        self.changes += u32::from(!self.last.1.keys().eq(before.keys()));
        for (key, &(count, time_s)) in
            self.last.1.iter().filter(|(key, _)| key.1.kind() != CallKind::Poll)
        {
            let Some(&(count_before, before_s)) = before.get(key) else { continue };
            if let Some(new) = count.checked_sub(count_before).filter(|&new| new as f64 <= most) {
                let sum = self.sums.entry(*key).or_default();
                *sum = (sum.0 + new, sum.1 + (time_s - before_s).max(0.0));
            }
        }
        // A function is part of the main loop if it is called nearly as often as the commonest.
        let counts = || self.sums.values().map(|sum| sum.0);
        let commonest = counts().max().unwrap_or(0);
        SteadyCalls {
            count: counts().sum(),
            time_s: self.sums.values().map(|sum| sum.1).sum(),
            per_step: counts().filter(|&count| count > commonest / 4).count() as u32,
            changes: self.changes,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn polls_hot_functions_and_the_calls_of_a_window_are_not_progress() {
        let mut meter = ProgressMeter::default();
        let mut add = |second, calls: &[(&str, u64)]| {
            let entry =
                |&(stem, count)| ((7, Function::from_stem(stem).unwrap()), (count, count as f64));
            meter.add(Time(Duration::from_secs(second)), calls.iter().map(entry).collect())
        };
        add(1, &[("Isend", 10), ("Wait", 10), ("Bcast", 1), ("Test", 5), ("Send", 1)]);
        let later = [
            ("Isend", 60),
            ("Wait", 59),
            ("Bcast", 2),
            ("Test", 90),
            ("Send", 50_000),
            ("Recv", 9),
        ];
        assert_eq!(
            add(2, &later),
            SteadyCalls { count: 100, time_s: 100.0, per_step: 2, changes: 2 }
        );
        assert_eq!(add(3, &[]), SteadyCalls { count: 100, time_s: 100.0, per_step: 2, changes: 3 });
    }
}

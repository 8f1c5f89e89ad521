//! Sums a rank's MPI time: the time in which at least one of its threads is in an MPI call.
//!
//! Each thread's own time comes from [`ThreadAccount::advance`]. Threads can be in MPI at the same
//! time, so the rank's time is the union of theirs and not their sum.

use std::collections::BTreeMap;

use super::thread::{Coverage, ThreadAccount};
use crate::reading::RankReading;

#[derive(Debug, Default)]
pub(super) struct MpiTime {
    pub total_ns: u64,
    /// [`RankReading::any_inside_ns`] at the previous reading.
    any_inside_ns: u64,
}

impl MpiTime {
    /// Adds a reading, taken `elapsed_ns` after the previous one, to each thread's account and to
    /// the rank's total.
    pub fn add(
        &mut self,
        threads: &mut BTreeMap<u32, ThreadAccount>,
        reading: &RankReading,
        elapsed_ns: u64,
        coverage: Coverage,
    ) {
        let mut times = Vec::new();
        for thread in &reading.threads {
            let account = threads.entry(thread.index).or_default();
            times.push(account.advance(elapsed_ns, &thread.calls, coverage, &thread.samples));
        }
        for &(number, place) in &reading.placed {
            let placed = threads.values_mut().map(|it| it.place(number, place, coverage.sampled));
            self.total_ns = self.total_ns.saturating_add(placed.max().unwrap_or(0));
        }
        let measured = reading.any_inside_ns.saturating_sub(self.any_inside_ns);
        self.any_inside_ns = reading.any_inside_ns;
        let measured = coverage.sampled.is_empty().then_some(measured);
        self.total_ns = self.total_ns.saturating_add(union(&times, elapsed_ns, measured));
    }

    /// Adds the time for which no sample has arrived yet. Call it when sampling ends.
    pub fn settle(&mut self, threads: &mut BTreeMap<u32, ThreadAccount>) {
        let mut longest = 0;
        for account in threads.values_mut() {
            longest = longest.max(account.divide_unsampled());
        }
        self.total_ns = self.total_ns.saturating_add(longest);
    }
}

/// The part of an interval in which any thread was in MPI, given each thread's time in MPI.
///
/// `measured` is the union as the source timed it. It is `None` while some functions are sampled,
/// and threads are then assumed to be independent. A race between threads can spoil the measured
/// value, so the result is clamped between the longest thread and the sum of all.
fn union(threads: &[u64], elapsed_ns: u64, measured: Option<u64>) -> u64 {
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

    #[test]
    fn a_union_lies_between_the_longest_thread_and_the_sum() {
        assert_eq!(union(&[30], 100, Some(99)), 30);
        assert_eq!(union(&[30, 40], 100, Some(50)), 50);
        assert_eq!(union(&[30, 40], 100, Some(0)), 40);
        assert_eq!(union(&[50, 50], 100, None), 75);
    }
}

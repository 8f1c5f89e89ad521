//! Joins what two agents saw of one rank, before and after a restart.

use crate::accuracy::Accuracy;
use crate::totals::{CallTotals, RankTotals};

impl RankTotals {
    /// The rank's whole run. What was seen stands for the gap between the two, unless the gap is
    /// longer. Counts become lower bounds. Functions, call sites and traffic are known only for the
    /// later stretch, since an agent works them out at a rank's end.
    pub(crate) fn across_restart(self, other: Self) -> Self {
        let is_later = self.start_unix_s() > other.start_unix_s();
        let (before, mut after) = if is_later { (other, self) } else { (self, other) };
        let seen_s = before.wall_s + after.wall_s;
        let starts = before.start_unix_s().zip(after.start_unix_s());
        let gap_s = starts.map_or(0.0, |(first, second)| (second - first - before.wall_s).max(0.0));
        let is_covered = seen_s > 0.0 && gap_s <= seen_s;
        let scale = if is_covered { (seen_s + gap_s) / seen_s } else { 1.0 };
        let sum = |time: fn(&Self) -> f64| (time(&before) + time(&after)) * scale;

        let seconds = (before.core_seconds() + after.core_seconds()).times(scale);
        let mut rank = Self {
            started_at: before.start_unix_s(),
            gap_s: Some(gap_s + before.gap_s.unwrap_or(0.0) + after.gap_s.unwrap_or(0.0)),
            wall_s: sum(|it| it.wall_s),
            mpi_s: sum(|it| it.mpi_s),
            unknown_s: sum(|it| it.unknown_s),
            frozen_s: sum(|it| it.frozen_s),
            parked_s: sum(|it| it.parked_s),
            overhead_s: before.overhead_s + after.overhead_s,
            runqueue_s: after.runqueue_s.map(|_| sum(|it| it.runqueue_s.unwrap_or(0.0))),
            exact: false,
            partial: before.partial || !is_covered,
            time: before.time.or(after.time).and(seconds.shares()),
            threads: before.threads.max(after.threads),
            cores: before.cores.max(after.cores),
            peak_rss_bytes: before.peak_rss_bytes.max(after.peak_rss_bytes),
            phases: None,
            ..after.clone()
        };
        let of_later = after.core_seconds();
        for function in &mut rank.profile {
            let factor = seconds[function.part] / of_later[function.part].max(function.time_s);
            for time_s in [&mut function.time_s, &mut function.serial_s, &mut function.formatting_s]
            {
                *time_s *= factor;
            }
        }
        if let Some(threading) = rank.threading.as_mut().filter(|_| after.wall_s > 0.0) {
            let factor = rank.wall_s / after.wall_s;
            threading.serial_s = threading.serial_s.map(|it| it * factor);
            threading.runqueue_s *= factor;
        }
        if let (Some(files), Some(earlier)) = (&mut rank.files, before.files) {
            files.read_bytes += earlier.read_bytes;
            files.written_bytes += earlier.written_bytes;
        }
        rank.files.iter_mut().for_each(|files| files.at_least = true);
        rank.traffic.iter_mut().for_each(|traffic| traffic.accuracy = Accuracy::Incomplete);
        rank.call_sites.iter_mut().for_each(|site| site.accuracy = Accuracy::Incomplete);
        rank.calls.clear();
        for (name, calls) in before.calls.into_iter().chain(std::mem::take(&mut after.calls)) {
            add_seen(rank.calls.entry(name).or_default(), &calls, scale);
        }
        rank
    }
}

/// Adds the calls that probes saw one by one, which are certain.
fn add_seen(sum: &mut CallTotals, calls: &CallTotals, scale: f64) {
    let bytes = calls.bytes_seen.or(calls.bytes);
    sum.count += calls.count_seen.unwrap_or(calls.count);
    sum.bytes = bytes.map(|bytes| bytes + sum.bytes.unwrap_or(0)).or(sum.bytes);
    sum.time_s += calls.time_s * scale;
    sum.at_least = true;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretch(started_at: f64, wall_s: f64, mpi_s: f64) -> RankTotals {
        let sends = CallTotals { count: 5, time_s: mpi_s, exact: true, ..CallTotals::default() };
        let (started_at, calls) = (Some(started_at), [("MPI_Send".into(), sends)].into());
        RankTotals { started_at, wall_s, mpi_s, calls, exact: true, ..RankTotals::default() }
    }

    #[test]
    fn what_was_seen_stands_for_a_short_gap() {
        let late = RankTotals { partial: true, ..stretch(106.0, 4.0, 3.0) };
        let rank = late.across_restart(stretch(100.0, 4.0, 1.0));
        assert_eq!((rank.wall_s, rank.mpi_s, rank.gap_s), (10.0, 5.0, Some(2.0)));
        assert_eq!((rank.started_at, rank.accuracy()), (Some(100.0), Accuracy::Estimated));
        let sends = &rank.calls["MPI_Send"];
        assert_eq!((sends.count, sends.at_least, sends.time_s), (10, true, 5.0));
    }

    #[test]
    fn a_long_gap_leaves_the_rank_partial() {
        let rank = stretch(100.0, 4.0, 1.0).across_restart(stretch(200.0, 4.0, 3.0));
        assert_eq!((rank.wall_s, rank.accuracy()), (8.0, Accuracy::Incomplete));
    }
}

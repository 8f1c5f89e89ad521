//! Confidence intervals from paired measurements.

use std::fmt;

use super::sample::Measurements;
use super::table::verdict;

/// An estimate, and bounds that hold the truth at least 19 times in 20.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// The centre of the differences within pairs, by Hodges and Lehmann, with the bounds of
    /// Wilcoxon's signed-rank test. Unlike a mean, these are not widened by a few pairs in which the
    /// machine stalled. Fewer than six pairs give no bounds.
    pub fn of_differences(differences: impl IntoIterator<Item = f64>) -> Self {
        let values = Vec::from_iter(differences);
        let with_later =
            |(i, a): (usize, &f64)| Vec::from_iter(values[i..].iter().map(|b| a.midpoint(*b)));
        let midpoints: Measurements = values.iter().enumerate().flat_map(with_later).collect();
        let sorted = midpoints.sorted();
        let (low, high) = match critical_rank_sum(values.len()) {
            Some(rank) => (sorted[rank], sorted[sorted.len() - 1 - rank]),
            None => (f64::NEG_INFINITY, f64::INFINITY),
        };
        Self { estimate: midpoints.median(), low, high }
    }

    /// The same interval on another scale. `convert` must keep the order of values.
    pub fn map(self, convert: impl Fn(f64) -> f64) -> Self {
        Self { estimate: convert(self.estimate), low: convert(self.low), high: convert(self.high) }
    }

    /// Whether the interval comes within `margin` of `value`.
    pub fn reaches(self, value: f64, margin: f64) -> bool {
        (self.low - margin..=self.high + margin).contains(&value)
    }

    /// The verdict on a cost, in percent, that must be below `limit`.
    pub fn verdict_below(self, limit: f64) -> String {
        let target = format!("< {limit}%");
        if self.reaches(limit, 0.0) {
            format!("{target}: NOT SHOWN")
        } else {
            verdict(target, self.high < limit)
        }
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { estimate, low, high }, decimals) = (self, f.precision().unwrap_or(2));
        write!(f, "{estimate:.decimals$}")?;
        if high.is_finite() {
            write!(f, " ({low:.decimals$} to {high:.decimals$})")?;
        }
        Ok(())
    }
}

/// The largest sum of ranks that `pairs` random signs stay at or below at most once in 40 times.
fn critical_rank_sum(pairs: usize) -> Option<usize> {
    let mut chances = vec![0.0; pairs * (pairs + 1) / 2 + 1];
    chances[0] = 1.0;
    for rank in 1..=pairs {
        for sum in (0..chances.len()).rev() {
            let with_rank = sum.checked_sub(rank).map_or(0.0, |rest| chances[rest]);
            chances[sum] = f64::midpoint(chances[sum], with_rank);
        }
    }
    let mut total = 0.0;
    let beyond = chances.iter().position(|chance| {
        total += chance;
        total > 0.025
    });
    beyond?.checked_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_sums_are_those_of_wilcoxons_table() {
        let sums = [0, 5, 6, 10, 20, 30].map(critical_rank_sum);
        assert_eq!(sums, [None, None, Some(0), Some(8), Some(52), Some(137)]);
    }

    #[test]
    fn a_stall_moves_neither_the_estimate_nor_a_bound() {
        let with = |last| Interval::of_differences((1..20).map(f64::from).chain([last]));
        assert_eq!(with(20.0), Interval { estimate: 10.5, low: 7.5, high: 13.5 });
        assert_eq!(with(100.0), with(1e6));
    }

    #[test]
    fn a_target_is_met_only_by_the_upper_end() {
        let judge = |low, high| Interval { estimate: 0.9, low, high }.verdict_below(1.0);
        assert_eq!(judge(0.8, 0.95), "< 1%: met");
        assert_eq!(judge(0.8, 1.1), "< 1%: NOT SHOWN");
        assert_eq!(judge(1.05, 1.1), "< 1%: MISSED");
        assert_eq!(Interval::of_differences([0.5; 5]).verdict_below(1.0), "< 1%: NOT SHOWN");
    }
}

//! Checks each claim that a report makes about counts and bytes. An *entry* is the count, or the
//! bytes, of one function in one rank.

use std::collections::BTreeMap;

use crate::bench::outcome::BenchCalls;
use crate::bench::sample::Measurements;

#[derive(Default)]
pub struct TrueCalls {
    pub count: f64,
    pub bytes: Option<f64>,
}

/// One rank's calls, by function.
pub type TrueTotals = BTreeMap<String, TrueCalls>;

#[derive(Default)]
pub struct ClaimTally {
    pub exact: usize,
    pub false_exact: usize,
    /// Entries that are not exact. The rest of the fields are about these.
    pub inexact: usize,
    pub lower_bounds: usize,
    pub false_lower_bounds: usize,
    pub ranges: usize,
    pub ranges_that_hold: usize,
    /// Half of each range over the truth. An entry with no range counts as infinitely wide.
    pub half_widths: Measurements,
}

impl ClaimTally {
    /// Adds one rank's entries, and returns a line for each false claim.
    pub fn add_rank(
        &mut self,
        truth: &TrueTotals,
        reported: &BTreeMap<String, BenchCalls>,
    ) -> Vec<String> {
        let (absent, mut faults) = (BenchCalls::default(), Vec::new());
        for (function, truth) in truth {
            let calls = reported.get(function).unwrap_or(&absent);
            let mut add = |unit, truth, value, range| {
                let fault = self.add(truth, value, range, calls);
                faults.extend(
                    fault.map(|it| format!("{function}: {truth} {unit}, reported as {it}")),
                );
            };
            add("calls", truth.count, Some(calls.count), calls.count_range);
            if let Some(bytes) = truth.bytes.filter(|&bytes| bytes > 0.0) {
                add("bytes", bytes, calls.bytes, calls.bytes_range);
            }
        }
        faults
    }

    /// Adds an entry, and returns its claim if that is false.
    fn add(
        &mut self,
        truth: f64,
        value: Option<f64>,
        range: Option<[f64; 2]>,
        calls: &BenchCalls,
    ) -> Option<String> {
        if calls.exact {
            self.exact += usize::from(value.is_some());
            let wrong = value.filter(|&value| value != truth)?;
            self.false_exact += 1;
            return Some(format!("exactly {wrong}"));
        }
        self.inexact += 1;
        self.half_widths
            .push(range.map_or(f64::INFINITY, |[low, high]| (high - low) / 2.0 / truth));
        let mut fault = None;
        if let Some([low, high]) = range {
            self.ranges += 1;
            if (low..=high).contains(&truth) {
                self.ranges_that_hold += 1;
            } else {
                fault = Some(format!("{low} to {high}"));
            }
        }
        if let Some(bound) = value.filter(|_| calls.at_least) {
            self.lower_bounds += 1;
            if bound > truth {
                self.false_lower_bounds += 1;
                fault = Some(format!("≥ {bound}"));
            }
        }
        fault
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_false_claim_is_found() {
        let reported = serde_json::json!({
            "bound": {"count": 101, "bytes": 800, "exact": false, "at_least": true},
            "exact": {"count": 100, "bytes": 799, "exact": true},
            "range": {"count": 95, "bytes": 700, "exact": false,
                      "count_range": [80, 100], "bytes_range": [600, 760]},
        });
        let truth = ["absent", "bound", "exact", "range"]
            .map(|name| (name.into(), TrueCalls { count: 100.0, bytes: Some(800.0) }));
        let mut tally = ClaimTally::default();
        assert_eq!(
            tally.add_rank(&truth.into(), &serde_json::from_value(reported).unwrap()),
            [
                "bound: 100 calls, reported as ≥ 101",
                "exact: 800 bytes, reported as exactly 799",
                "range: 800 bytes, reported as 600 to 760",
            ]
        );
        assert_eq!((tally.exact, tally.false_exact, tally.inexact), (2, 1, 6));
        assert_eq!((tally.lower_bounds, tally.false_lower_bounds), (2, 1));
        assert_eq!((tally.ranges, tally.ranges_that_hold), (2, 1));
        assert_eq!(tally.half_widths.sorted()[..3], [0.1, 0.1, f64::INFINITY]);
    }
}

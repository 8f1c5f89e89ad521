//! A number of calls or bytes, with how far it can be trusted.

use crate::accuracy::Accuracy;
use crate::totals::CallTotals;

/// A number of calls or bytes: exact, an estimate, or a lower bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantity {
    /// The number, its estimate or its lower bound.
    pub value: u64,
    /// Which of those `value` is.
    pub accuracy: Accuracy,
    /// `[low, high]`, if `value` is an estimate and has a range.
    pub range: Option<[u64; 2]>,
    /// The part of `value` that was seen, and so is certain.
    pub seen: u64,
}

impl Quantity {
    /// Exactly none.
    pub const ZERO: Self = Self::new(0, Accuracy::Exact);

    /// A quantity with no range.
    pub const fn new(value: u64, accuracy: Accuracy) -> Self {
        Self { value, accuracy, range: None, seen: value }
    }

    /// One rank's number of calls.
    pub fn count_of(calls: &CallTotals) -> Self {
        Self::of(calls, calls.count, calls.count_range, calls.count_seen)
    }

    /// The bytes that one rank's calls sent, if their sizes are known.
    pub fn bytes_of(calls: &CallTotals) -> Option<Self> {
        Some(match (calls.count_range, calls.bytes_range) {
            (Some(_), None) if !calls.exact => Self::new(calls.bytes?, Accuracy::Incomplete),
            (_, range) => Self::of(calls, calls.bytes?, range, calls.bytes_seen),
        })
    }

    fn of(calls: &CallTotals, value: u64, range: Option<[u64; 2]>, seen: Option<u64>) -> Self {
        if calls.at_least {
            Self::new(value, Accuracy::Incomplete)
        } else if calls.exact || range == Some([value; 2]) {
            Self::new(value, Accuracy::Exact)
        } else {
            // A report that someone has edited can have an estimate outside its range.
            let range = range.map(|[low, high]| [low.min(value), high.max(value)]);
            Self {
                value,
                accuracy: Accuracy::Estimated,
                range,
                seen: seen.map_or(value, |it| it.min(value)),
            }
        }
    }

    /// The value, unless it is a lower bound of 0, which says nothing.
    pub fn known(self) -> Option<u64> {
        (self.value > 0 || self.accuracy.is_complete()).then_some(self.value)
    }

    /// The range of an estimate, or twice an exact value.
    pub fn bounds(self) -> Option<[u64; 2]> {
        if self.accuracy.is_exact() { Some([self.value; 2]) } else { self.range }
    }

    /// The lower bound for a whole of which this is a part. An estimate can be too high, so it
    /// gives only what was seen.
    pub fn lower_bound(self) -> Self {
        Self::new(self.seen, Accuracy::Incomplete)
    }

    /// The sum, which saturates. Ranges are added end to end, since ranks that run one program err
    /// in the same direction.
    pub fn plus(self, other: Self) -> Self {
        let accuracy = self.accuracy.max(other.accuracy);
        let [a, b] =
            [self, other].map(|it| if accuracy.is_complete() { it } else { it.lower_bound() });
        let bounds = a.bounds().zip(b.bounds()).filter(|_| !accuracy.is_exact());
        let range = bounds.map(|(a, b)| [0, 1].map(|end| a[end].saturating_add(b[end])));
        Self {
            value: a.value.saturating_add(b.value),
            accuracy,
            range,
            seen: a.seen.saturating_add(b.seen),
        }
    }

    /// The quantity as people read it, with the number written by `format`: `1,204`, `≥1.20k`,
    /// `~1.20k ±15%`, or `-` if nothing is known. The percentage reaches the range's farther end.
    pub fn show(self, format: impl Fn(u64) -> String) -> String {
        let Some(value) = self.known() else { return "-".into() };
        let figure = self.accuracy.mark(format(value));
        let Some([low, high]) = self.range else { return figure };
        let reach = u128::from(value.abs_diff(low).max(value.abs_diff(high)));
        format!("{figure} ±{}%", (100 * reach).div_ceil(value.max(1).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 100 calls of 8 bytes, after `change`.
    fn sends(change: impl Fn(&mut CallTotals)) -> [Quantity; 2] {
        let mut calls = CallTotals { count: 100, bytes: Some(800), ..CallTotals::default() };
        change(&mut calls);
        [Quantity::count_of(&calls), Quantity::bytes_of(&calls).unwrap()]
    }

    fn show(quantity: Quantity) -> String {
        quantity.show(|value| value.to_string())
    }

    #[test]
    fn count_and_bytes_each_have_their_own_accuracy() {
        let shown = |change: fn(&mut CallTotals)| sends(change).map(show);
        assert_eq!(shown(|it| it.exact = true), ["100", "800"]);
        assert_eq!(shown(|it| it.at_least = true), ["≥100", "≥800"]);
        assert_eq!(shown(|_| {}), ["~100", "~800"]);
        assert_eq!(shown(|it| it.count_range = Some([90, 115])), ["~100 ±15%", "≥800"]);
        assert_eq!(
            shown(|it| (it.count_range, it.bytes_range) = (Some([100; 2]), Some([599, 900]))),
            ["100", "~800 ±26%"]
        );
    }

    #[test]
    fn a_lower_bound_of_nothing_is_not_shown() {
        let zeros = [Accuracy::Exact, Accuracy::Incomplete].map(|it| Quantity::new(0, it));
        assert_eq!(zeros.map(show), ["0", "-"]);
    }

    #[test]
    fn ranges_add_up_end_to_end() {
        let [estimate, _] = sends(|it| it.count_range = Some([90, 115]));
        let [exact, _] = sends(|it| it.exact = true);
        let sum = estimate.plus(estimate).plus(exact);
        assert_eq!((sum.value, sum.range), (300, Some([280, 330])));
        assert_eq!(exact.plus(exact), Quantity::new(200, Accuracy::Exact));
        assert_eq!(estimate.plus(sends(|_| {})[0]), Quantity::new(200, Accuracy::Estimated));
    }

    #[test]
    fn an_estimate_adds_only_what_was_seen_to_a_lower_bound() {
        let [estimate, _] =
            sends(|it| (it.count_range, it.count_seen) = (Some([60, 115]), Some(7)));
        let seen = Quantity::new(3, Accuracy::Incomplete);
        assert_eq!([estimate.plus(seen), seen.plus(estimate)].map(show), ["≥10", "≥10"]);
    }
}

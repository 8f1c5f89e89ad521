//! Helpers for numbers that the analysis and the formats share.

use lockstep_model::{Accuracy, Quantity};
use lockstep_text::figures::{bytes, count, rough_count};

/// `part / whole`, or 0 if `whole` is not positive.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Formats a count with every digit if it is exact, and with three digits otherwise.
pub fn count_with(value: u64, accuracy: Accuracy) -> String {
    if accuracy.is_exact() { count(value) } else { rough_count(value) }
}

/// Formats a count with its sign and its range.
pub fn show_count(count: Quantity) -> String {
    count.show(|value| count_with(value, count.accuracy))
}

/// Formats a size with its sign and its range, or a dash if it is unknown.
pub fn show_bytes(size: Option<Quantity>) -> String {
    size.map_or("-".into(), |size| size.show(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exact_counts_show_every_digit() {
        let accuracies = [Accuracy::Exact, Accuracy::Estimated, Accuracy::Incomplete];
        assert_eq!(accuracies.map(|it| count_with(1_204_050, it)), ["1,204,050", "1.20M", "1.20M"]);
    }
}

//! Helpers for numbers that the analysis and the formats share.

use lockstep_model::Accuracy;
use lockstep_text::figures::{count, rough_count};

/// `part / whole`, or 0 if `whole` is not positive.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Formats a count with every digit if it is exact, and with three digits otherwise.
pub fn count_with(value: u64, accuracy: Accuracy) -> String {
    if accuracy.is_exact() { count(value) } else { rough_count(value) }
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

//! Repeated measurements of one thing.

/// One value from each round.
#[derive(Clone, Default)]
pub struct Measurements(Vec<f64>);

impl Measurements {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// The median. It is NaN if there are no values, so that no target counts as met.
    pub fn median(&self) -> f64 {
        match self.sorted().as_slice() {
            [] => f64::NAN,
            sorted => sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]),
        }
    }

    /// The ratios to `base`, taken round by round, since runs that are close in time see the same
    /// machine noise.
    pub fn over(&self, base: &Self) -> Self {
        self.pairs(base).map(|(value, base)| value / base).collect()
    }

    /// Each round's value here, with the same round's in `base`.
    pub fn pairs(&self, base: &Self) -> impl Iterator<Item = (f64, f64)> {
        self.0.iter().copied().zip(base.0.iter().copied())
    }

    /// The median, and the least and the greatest if there are several values.
    pub fn spread(&self, decimals: usize) -> String {
        let median = self.median();
        match self.sorted().as_slice() {
            [low, .., high] => format!("{median:.decimals$} ({low:.decimals$}-{high:.decimals$})"),
            _ => format!("{median:.decimals$}"),
        }
    }

    pub fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }
}

impl FromIterator<f64> for Measurements {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        Self(Vec::from_iter(values))
    }
}

/// The arms of a round in random order, so that no rhythm of the machine can favour one.
pub fn shuffled<T, const N: usize>(mut arms: [T; N]) -> [T; N] {
    fastrand::shuffle(&mut arms);
    arms
}

/// The order of `count` runs in a round. It rotates with each round, so that no run always has the
/// same position.
pub fn turns(round: usize, count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |turn| (turn + round) % count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_within_rounds() {
        let ratios =
            Measurements(vec![2.0, 30.0, 4.0, 5.0]).over(&Measurements(vec![1.0, 10.0, 4.0, 1.0]));
        assert_eq!(ratios.spread(1), "2.5 (1.0-5.0)");
        assert_eq!(Measurements(vec![7.0]).spread(0), "7");
        assert!(Measurements::default().median().is_nan());
    }
}

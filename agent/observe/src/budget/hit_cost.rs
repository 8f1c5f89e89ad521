//! What a probe hit costs in a running job, compared with its cost at calibration.
//!
//! Calibration times one warm thread. In a job, caches are cold, cores contend for the kernel's
//! locks, and each hit runs the handlers of other processes' links. Samples show all of that, as
//! time in which the kernel was handling a hit.

/// The calibrated cost counts as evidence worth this many samples, so that one stray sample changes
/// little.
const PRIOR_SAMPLES: f64 = 8.0;
/// Older evidence is halved whenever there is more than this many samples' worth.
const MAX_SAMPLES: f64 = 200.0;
const MAX_FACTOR: f64 = 64.0;
/// The least factor for a thread that is switched out between its calls, and so finds the caches cold.
pub(crate) const COLD_FACTOR: f64 = 2.0;

#[derive(Debug, Default)]
pub(crate) struct HitSlowdown {
    /// The hits' calibrated cost and their sampled cost, in samples.
    expected: f64,
    found: f64,
}

impl HitSlowdown {
    /// Adds a rank's time in hits by calibration, and by samples taken `period_ns` apart.
    pub fn add(&mut self, calibrated_ns: u64, sampled_ns: u64, period_ns: u64) {
        self.expected += calibrated_ns as f64 / period_ns as f64;
        self.found += sampled_ns as f64 / period_ns as f64;
        if self.expected.max(self.found) > MAX_SAMPLES {
            (self.expected, self.found) = (self.expected / 2.0, self.found / 2.0);
        }
    }

    /// How many times its calibrated cost a hit takes. Never below 1: samples miss the part of a
    /// hit in which interrupts are off.
    pub fn factor(&self) -> f64 {
        // The less was expected, the less a sample may be doubted.
        let prior = PRIOR_SAMPLES / (self.found / PRIOR_SAMPLES).max(1.0).powi(2);
        ((self.found + prior) / (self.expected + prior)).clamp(1.0, MAX_FACTOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn factor(history: &[(u64, u64)]) -> f64 {
        let mut slowdown = HitSlowdown::default();
        for &(expected, found) in history {
            slowdown.add(expected, found, 1);
        }
        slowdown.factor()
    }

    #[test]
    fn the_factor_follows_the_samples_once_there_are_enough() {
        assert_eq!(factor(&[]), 1.0);
        assert_eq!(factor(&[(100, 80)]), 1.0);
        assert_eq!(factor(&[(0, 1)]), 1.125);
        assert!((14.0..16.0).contains(&factor(&[(4, 64)])));
        assert!(factor(&[[(4, 64)].as_slice(), &[(50, 50); 30]].concat()) < 1.05);
    }
}

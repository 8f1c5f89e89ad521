//! What must hold from one scrape of an agent to the next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstep_tests::metrics::Scrape;

/// A job's series stay for five minutes after its end, and no job of a soak test runs for two
/// minutes.
const MAX_SERIES_AGE: Duration = Duration::from_secs(7 * 60);

#[derive(Default)]
pub struct Scrapes {
    counters: BTreeMap<(String, BTreeMap<String, String>), f64>,
    first_seen: BTreeMap<String, Instant>,
}

impl Scrapes {
    /// Checks that no counter has fallen, and that no job's series have stayed too long.
    pub fn check(&mut self, metrics: Scrape, now: Instant) -> Result<()> {
        let before = std::mem::take(&mut self.counters);
        for sample in metrics.0 {
            if let Some(job) = sample.labels.get("job_id") {
                let since = *self.first_seen.entry(job.clone()).or_insert(now);
                ensure!(now - since <= MAX_SERIES_AGE, "{sample:?} never expires");
            }
            if sample.name.ends_with("_total") {
                let series = (sample.name, sample.labels);
                let last = before.get(&series).copied().unwrap_or_default();
                ensure!(sample.value >= last, "{series:?} fell from {last} to {}", sample.value);
                self.counters.insert(series, sample.value);
            }
        }
        Ok(())
    }
}

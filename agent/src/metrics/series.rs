//! Metrics, their labelled series, and samples of those series.

/// A metric's Prometheus type.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram(BucketScale),
}

/// The unit of a histogram, which fixes its buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BucketScale {
    Nanoseconds,
    Bytes,
}

impl BucketScale {
    /// The buckets' exclusive upper limits. They must be powers of two, like the observer's, so
    /// that each of the observer's buckets falls into exactly one.
    pub fn limits(self) -> &'static [u64] {
        match self {
            Self::Nanoseconds => &[1 << 10, 1 << 13, 1 << 17, 1 << 20, 1 << 23, 1 << 27, 1 << 30],
            Self::Bytes => &[1 << 6, 1 << 10, 1 << 13, 1 << 16, 1 << 20, 1 << 24],
        }
    }

    /// The `le` label of the bucket below `limit`.
    pub fn upper_bound(self, limit: u64) -> f64 {
        match self {
            Self::Nanoseconds => limit as f64 / 1e9,
            Self::Bytes => (limit - 1) as f64,
        }
    }
}

/// A metric's declaration in the catalog.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    pub name: &'static str,
    pub kind: MetricKind,
    pub help: &'static str,
}

impl Metric {
    /// A sample of this metric with the given labels.
    pub fn at(
        &'static self,
        labels: &[(&'static str, &str)],
        value: impl Into<SampleValue>,
    ) -> MetricSample {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        (Series { metric: self, labels }, value.into())
    }
}

/// A metric with its labels. The `job_id` label is not among them; it is added when the page is
/// written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub metric: &'static Metric,
    pub labels: Vec<(&'static str, String)>,
}

impl Series {
    /// How many series Prometheus stores for this one.
    pub fn cost(&self) -> usize {
        match self.metric.kind {
            MetricKind::Counter | MetricKind::Gauge => 1,
            // One series for each bucket, plus `+Inf` and `_count`.
            MetricKind::Histogram(scale) => scale.limits().len() + 2,
        }
    }
}

/// The current value of a series.
#[derive(Clone, Debug, PartialEq)]
pub enum SampleValue {
    Number(f64),
    /// The count in each bucket of a [`BucketScale`], then the count above the last limit. The
    /// counts are not cumulative.
    Buckets(Vec<u64>),
}

impl SampleValue {
    /// Updates a counter or histogram without ever lowering it, since Prometheus takes a fall for a
    /// restart.
    pub fn raise_to(&mut self, new: Self) {
        match (self, new) {
            (Self::Number(old), Self::Number(new)) => *old = old.max(new),
            (Self::Buckets(old), Self::Buckets(new)) => {
                for (old, new) in old.iter_mut().zip(new) {
                    *old = new.max(*old);
                }
            }
            (old, new) => *old = new,
        }
    }
}

impl From<f64> for SampleValue {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<usize> for SampleValue {
    fn from(count: usize) -> Self {
        Self::Number(count as f64)
    }
}

impl From<bool> for SampleValue {
    fn from(flag: bool) -> Self {
        Self::Number(flag.into())
    }
}

/// A series with its current value.
pub type MetricSample = (Series, SampleValue);

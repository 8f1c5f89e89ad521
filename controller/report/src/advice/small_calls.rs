//! Tells whether the calls of one category were small and frequent.

use std::collections::BTreeSet;

use lockstep_abi::CallKind;
use lockstep_model::{Accuracy, Bucket, CallSum, KindHistograms, Quantity};
use lockstep_text::figures::{bytes, rough_count, seconds};

use crate::analysis::time_split::{TimeCategory, kind_of};
use crate::figures::ratio;
use crate::report::JobReport;

/// Up to about this size, a message's cost is its latency and does not depend on its size.
const SMALL_BYTES: u64 = 2048;
/// The rate of calls, per rank and second, from which latency can matter.
const FREQUENT: f64 = 1000.0;
/// The fewest calls seen one by one that can stand for those that were not counted.
const MIN_SEEN: f64 = 1000.0;

pub(super) struct SmallCalls {
    /// Seconds inside the calls of known size, summed over ranks.
    pub time_s: f64,
    /// A sentence about the calls, up to where the share of time that they took would follow.
    pub evidence: String,
}

impl SmallCalls {
    /// `None` unless the job's calls of known size in `category` were small and frequent. `verb`
    /// and `noun` say what a rank did, such as "sent" and "messages".
    pub fn find(job: &JobReport, category: TimeCategory, verb: &str, noun: &str) -> Option<Self> {
        // The ranks' own calls are summed, since the summary of a job with missing ranks has only
        // lower bounds, while the mean of the ranks that were observed is known.
        let calls = job.ranks.iter().flat_map(|rank| &rank.calls);
        let sized: Vec<(CallKind, CallSum)> = calls
            .filter(|(name, _)| TimeCategory::of_call(name) == category)
            .filter_map(|(name, calls)| {
                let is_barrier = matches!(name.as_str(), "MPI_Barrier" | "MPI_Ibarrier");
                let sum = CallSum::of(calls);
                let bytes = if is_barrier { Quantity::ZERO } else { sum.bytes? };
                Some((kind_of(name)?, CallSum { bytes: Some(bytes), ..sum }))
            })
            .collect();
        let sum: CallSum = sized.iter().map(|(_, calls)| *calls).sum();
        let running_s = job.summary.time.running_s;

        let evidence = if let Some(size) = sum.mean_bytes() {
            let rate = ratio(sum.count.value as f64, running_s);
            (size.value <= SMALL_BYTES && rate >= FREQUENT).then(|| {
                let (rate, size) =
                    (sum.count.accuracy.mark(rough_count(rate as u64)), size.show(bytes));
                format!(
                    "The mean rank {verb} {rate} {noun} a second, of {size} on average, and spent"
                )
            })
        } else {
            // A lower bound can be a hundredth of the truth, so it gives neither a rate nor a mean.
            // The histograms are a sample of the calls, and probes only make those look slower.
            let kinds = sized.iter().map(|(kind, _)| kind.name()).collect();
            let (seen, mean_ns) = mean_limit(job, &kinds, |it| &it.duration_ns);
            let (_, size) = mean_limit(job, &kinds, |it| &it.size_bytes);
            let rate = ratio(ratio(sum.time_s, mean_ns / 1e9), running_s);
            (seen >= MIN_SEEN && size <= SMALL_BYTES as f64 && rate >= FREQUENT).then(|| {
                format!(
                    "Not all {noun} were counted. The {} calls that were seen one by one averaged \
                     under {} and {}, and the mean rank spent",
                    Accuracy::Estimated.mark(rough_count(seen as u64)),
                    bytes((size.ceil() as u64).max(1)),
                    seconds(mean_ns / 1e9),
                )
            })
        };
        Some(Self { time_s: sum.time_s, evidence: evidence? })
    }

    /// Whether the job lacks the counts that could rule out small calls in `category`. Those of
    /// polls do not matter: a rank polls for as long as it waits.
    pub fn could_hide_in(job: &JobReport, category: TimeCategory) -> bool {
        job.lacks_counts(|name| {
            TimeCategory::of_call(name) == category && kind_of(name) != Some(CallKind::Poll)
        })
    }
}

/// The number of values in the histograms of `kinds`, and the mean of their buckets' upper limits.
fn mean_limit(
    job: &JobReport,
    kinds: &BTreeSet<&str>,
    pick: fn(&KindHistograms) -> &[Bucket],
) -> (f64, f64) {
    let histograms = job.ranks.iter().flat_map(|rank| &rank.histograms);
    let of_kinds = histograms.filter(|(kind, _)| kinds.contains(kind.as_str()));
    let (mut values, mut sum) = (0.0, 0.0);
    for bucket in of_kinds.flat_map(|(_, histograms)| pick(histograms)) {
        values += bucket.count as f64;
        sum += bucket.count as f64 * bucket.below as f64;
    }
    (values, ratio(sum, values))
}

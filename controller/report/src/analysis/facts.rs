//! Short descriptions of how a job ran, which the text and the page both show.

use std::collections::BTreeMap;

use lockstep_model::{Accuracy, FileBytes, RankTotals};
use lockstep_text::figures::{bytes, percent, plural};
use time::OffsetDateTime;

use crate::history::hours;
use crate::report::JobReport;

/// When the first rank started, such as `2026-03-01 14:05 UTC`.
pub fn date(job: &JobReport) -> Option<String> {
    let first_s = job.ranks.iter().filter_map(RankTotals::start_unix_s).reduce(f64::min)?;
    let time = OffsetDateTime::from_unix_timestamp(first_s as i64).ok()?;
    Some(format!("{} {:02}:{:02} UTC", time.date(), time.hour(), time.minute()))
}

/// Such as `4 threads a rank`.
pub fn threads(job: &JobReport) -> Option<String> {
    let counts = || job.ranks.iter().filter_map(|rank| rank.threads);
    let (least, most) = (counts().min()?, counts().max()?);
    let from = if least == most { String::new() } else { format!("{least} to ") };
    Some(format!("{from}{} a rank", plural(most as usize, "thread")))
}

/// The largest rank's peak, and how near the fullest host came to the job's limit.
pub fn memory(job: &JobReport) -> Option<String> {
    let largest = job.ranks.iter().filter_map(|rank| rank.peak_rss_bytes).max()?;
    let mut by_host = BTreeMap::<_, u64>::new();
    for rank in &job.ranks {
        if let Some((peak, limit @ 1..)) = rank.peak_rss_bytes.zip(rank.memory_limit_bytes) {
            let sum = by_host.entry((&rank.host, rank.world, limit)).or_default();
            *sum = sum.saturating_add(peak);
        }
    }
    let fills = by_host.into_iter().map(|((.., limit), sum)| (sum as f64 / limit as f64, limit));
    // The ranks' peaks need not come together, and each counts the pages that they share.
    let of_limit = fills.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(share, limit)| {
        format!("; a host's ranks up to {} of {}", percent(share.min(1.0)), bytes(limit))
    });
    Some(format!("{} in the largest rank{}", bytes(largest), of_limit.unwrap_or_default()))
}

/// What the job lent to scavenger jobs or borrowed as one, and the slowdown that came of it.
pub fn lending(job: &JobReport) -> Option<String> {
    let bill = job.summary.lending?;
    let (verb, core_s, who) = match job.summary.is_scavenger() {
        true => ("borrowed", bill.borrowed_core_s, "the lending jobs were"),
        false => ("lent", bill.lent_core_s, "this job was"),
    };
    let slowdown = match bill.slowdown() {
        Some((slowdown, error)) if slowdown <= error => {
            format!("{who} at most {:.1}% slower meanwhile", (slowdown.max(0.0) + error) * 100.0)
        }
        Some((slowdown, error)) => {
            format!("{who} {:.1}% slower meanwhile, ± {:.1}", slowdown * 100.0, error * 100.0)
        }
        None => "the slowdown could not be measured".into(),
    };
    let time = match core_s < 360.0 {
        true => format!("{core_s:.1} core-seconds"),
        false => format!("{} core-hours", hours(core_s / 3600.0)),
    };
    Some(format!("{verb} about {time}; {slowdown}"))
}

/// What all ranks read and wrote, if that was a megabyte or more.
pub fn files(job: &JobReport) -> Option<String> {
    const NOTABLE_BYTES: u64 = 1_000_000;
    let all = || job.ranks.iter().filter_map(|rank| rank.files);
    let sum = |pick: fn(FileBytes) -> u64| all().map(pick).fold(0, u64::saturating_add);
    let (read, written) = (sum(|it| it.read_bytes), sum(|it| it.written_bytes));
    let is_whole = job.summary.accuracy.is_complete()
        && job.ranks.iter().all(|rank| rank.files.is_some_and(|it| !it.at_least));
    let show =
        |size| if is_whole { Accuracy::Estimated } else { Accuracy::Incomplete }.mark(bytes(size));
    (read.max(written) >= NOTABLE_BYTES)
        .then(|| format!("{} read, {} written", show(read), show(written)))
}

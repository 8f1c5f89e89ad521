//! The one-sentence verdict on a job, with its advice.

use lockstep_text::figures::percent;

use super::problem::Advice;
use super::rules;
use crate::report::JobReport;

/// Ranks that ran for less than this are not judged: one late wake-up would look like a problem.
const MIN_JUDGED_S: f64 = 0.1;
/// The parallel efficiency from which a job with no advice is called efficient.
const EFFICIENT: f64 = 0.8;

#[derive(Debug)]
pub struct JobVerdict {
    /// The verdict in one sentence.
    pub headline: String,
    /// The problems found, the most important first.
    pub advice: Vec<Advice>,
    /// Whether the job was judged, had no problem and was efficient.
    pub is_good: bool,
}

impl JobVerdict {
    pub fn of(job: &JobReport) -> Self {
        let plain = |text: &str| Self { headline: text.into(), advice: Vec::new(), is_good: false };
        let Some(efficiency) = job.summary.efficiency.filter(|_| !job.ranks.is_empty()) else {
            return plain("There are no MPI figures to judge.");
        };
        if job.ranks.iter().all(|rank| rank.running_s() < MIN_JUDGED_S) {
            return plain("The ranks ran too briefly to judge.");
        }
        let advice = rules::apply(job, efficiency);
        let useful = job.ratio_accuracy().mark(percent(efficiency.parallel));
        let is_good = advice.is_empty() && efficiency.parallel >= EFFICIENT;
        let subject = if job.summary.accuracy.is_complete() {
            "This job"
        } else {
            "What was seen of this job"
        };
        let headline = match advice.first() {
            Some(first) => {
                let cost = percent(first.cost);
                format!("{} cost about {cost} of this job's time.", first.problem.title())
            }
            None if is_good => {
                format!("{subject} ran efficiently: {useful} of its time was useful.")
            }
            None => format!("{subject} was {useful} efficient, and no one loss stands out."),
        };
        Self { headline, advice, is_good }
    }
}

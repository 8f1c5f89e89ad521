//! The verdict on a job, and advice drawn from its figures. `docs/report.md` gives the rules.

mod rules;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::JobReport;
use crate::summary::figures::{Trust, percent};

/// In less time than this, one late wake-up would look like a problem.
const SHORTEST_S: f64 = 0.1;
/// The parallel efficiency from which a job with no advice is called efficient.
const EFFICIENT: f64 = 0.8;

/// A cause of lost time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    SharedCores,
    BusyCores,
    Imbalance,
    SmallMessages,
    SmallCollectives,
    Io,
    Communication,
}

impl Problem {
    pub fn title(self) -> &'static str {
        match self {
            Self::SharedCores => "Ranks sharing a core",
            Self::BusyCores => "Competition for the CPUs",
            Self::Imbalance => "Load imbalance",
            Self::SmallMessages => "Many small messages",
            Self::SmallCollectives => "Many small collectives",
            Self::Io => "Time in I/O",
            Self::Communication => "Waiting for communication",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Advice {
    pub problem: Problem,
    /// The estimated share of the job's time that it took. The costs of two problems can overlap.
    pub cost: f64,
    /// The figures that show it.
    pub evidence: String,
    /// What to try.
    pub remedy: String,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    /// One sentence.
    #[serde(rename = "verdict")]
    pub headline: String,
    /// The costliest first.
    pub advice: Vec<Advice>,
    #[serde(skip)]
    pub is_good: bool,
}

impl Verdict {
    pub fn of(job: &JobReport) -> Self {
        let plain = |text: &str| Self { headline: text.into(), advice: Vec::new(), is_good: false };
        let Some(efficiency) = job.efficiency.filter(|_| !job.ranks.is_empty()) else {
            return plain("There are no MPI figures to judge.");
        };
        if job.ranks.iter().all(|rank| rank.running_s() < SHORTEST_S) {
            return plain("The ranks ran too briefly to judge.");
        }
        let advice = rules::apply(job, efficiency);
        let useful = job.trust().mark(percent(efficiency.parallel));
        let is_good = advice.is_empty() && efficiency.parallel >= EFFICIENT;
        let subject = if job.is_complete() { "This job" } else { "What was seen of this job" };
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

impl Advice {
    pub fn cost_text(&self) -> String {
        Trust::Estimate.mark(percent(self.cost))
    }
}

//! The problems that advice can name.

use lockstep_model::Accuracy;
use lockstep_text::figures::percent;
use serde::Serialize;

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

/// A problem found in a job, with its cost, evidence and remedy.
#[derive(Clone, Debug, Serialize)]
pub struct Advice {
    pub problem: Problem,
    /// The estimated share of the job's time that the problem cost. Two problems' costs can
    /// overlap.
    pub cost: f64,
    /// Sentences with the figures that show the problem.
    pub evidence: String,
    /// Sentences that say what the user could try.
    pub remedy: String,
}

impl Advice {
    /// The cost as a percentage, marked as an estimate.
    pub fn cost_text(&self) -> String {
        Accuracy::Estimated.mark(percent(self.cost))
    }
}

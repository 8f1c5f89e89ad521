//! The result of `why`, before it is formatted.

use lockstep_model::inspection::Inspection;
use lockstep_model::verdict::HangDiagnosis;

/// What was seen of a job, and what follows from it.
pub struct JobDiagnosis {
    /// The daemon's name for the job, if one was asked.
    pub job: Option<String>,
    pub inspection: Inspection,
    /// The gravest first. There is at least one.
    pub worlds: Vec<HangDiagnosis>,
    /// Nodes that did not answer, with the reasons.
    pub silent: Vec<(String, String)>,
}

impl JobDiagnosis {
    pub fn new(job: Option<String>, inspection: Inspection, silent: Vec<(String, String)>) -> Self {
        Self { job, worlds: HangDiagnosis::all(&inspection), inspection, silent }
    }
}

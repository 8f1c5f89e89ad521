//! The result of `why`, before it is formatted.

use lockstep_model::look::Look;
use lockstep_model::verdict::Finding;

/// What was seen of a job, and what follows from it.
pub struct Diagnosis {
    /// The daemon's name for the job, if one was asked.
    pub job: Option<String>,
    pub look: Look,
    /// The gravest first. There is at least one.
    pub findings: Vec<Finding>,
    /// Nodes that did not answer, with the reasons.
    pub silent: Vec<(String, String)>,
}

impl Diagnosis {
    pub fn new(job: Option<String>, look: Look, silent: Vec<(String, String)>) -> Self {
        Self { job, findings: Finding::all(&look), look, silent }
    }
}

//! What every agent tells its controller while jobs share cores, on one machine or in a cluster.

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::ids::JobId;
use crate::usage::UsageSample;

/// An input for the scheduling policy, or a warning that the policy cannot be carried out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SharingEvent {
    /// Whether a job can be frozen has changed. A new job cannot be.
    Schedulable {
        /// The job.
        job: JobId,
        /// Whether the job can be frozen now.
        schedulable: bool,
    },
    /// How a job asks to be scheduled. Sent at its launch, and whenever that changes.
    Described(JobId, Description),
    /// A sample of the jobs' usage, at the interval that the plans ask for.
    Usage(UsageSample),
    /// A message for the user or the administrator.
    Warning(String),
}

//! How a job ended.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::ids::JobId;
use crate::totals::JobTotals;

/// How a job's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// The process exited with this code.
    Code(u8),
    /// The process was killed by this signal.
    Signal(u8),
}

impl Exit {
    /// The exit code that a shell would report: 128+N for signal N.
    pub const fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
        }
    }
}

/// How a job ended on one node, and what was observed of it there. The controller stores it as is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResult {
    /// The job.
    pub job: JobId,
    /// How its first process on this node ended. Unknown for an external job, and for a managed
    /// job whose keeper was killed.
    pub exit: Option<Exit>,
    /// The time from the job's launch to the end of its first process.
    pub wall: Duration,
    /// The time for which its ranks, or the whole command, were frozen for other jobs.
    pub frozen: Duration,
    /// How the job asked to be scheduled.
    pub description: Description,
    /// What was observed.
    pub totals: JobTotals,
    /// What went wrong that the exit status does not show, such as running out of memory.
    pub trouble: Option<String>,
}

//! How a job ended.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Description, JobId, JobTotals};

/// How a job's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// As a shell has it: 128+N for signal N.
    pub const fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
        }
    }
}

/// The last word on a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnd {
    /// The job.
    pub job: JobId,
    /// How it ended.
    pub exit: Exit,
    /// From its launch to the end of its first process.
    pub wall: Duration,
    /// The time for which its ranks, or the whole command, were frozen for other jobs.
    pub frozen: Duration,
    /// What it said of itself.
    pub description: Description,
    /// What was observed.
    pub totals: JobTotals,
}

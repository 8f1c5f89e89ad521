//! Jobs and nodes as users see them. The field names are those of `--json` output.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Efficiency, JobId, Logs, Needs, Phase};

/// Running jobs, then waiting ones in their order, then those that ended last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The jobs.
    pub jobs: Vec<JobInfo>,
    /// How many more there are.
    pub omitted: usize,
}

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// In the queue.
    #[default]
    Pending,
    /// Its nodes are getting ready.
    Starting,
    /// Running under the scheduler.
    Running,
    /// Frozen until it is resumed.
    Suspended,
    /// Something else started it, and it has not been adopted.
    Observed,
    /// Its processes are being ended.
    Completing,
    /// It exited with 0.
    Completed,
    /// It exited with another code, or could not go on.
    Failed,
    /// Somebody cancelled it.
    Cancelled,
    /// It reached its time limit.
    Timeout,
    /// Something else started it, and only that knows how it ended.
    Ended,
}

impl JobState {
    /// The name used in listings and metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Observed => "observed",
            Self::Completing => "completing",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Timeout => "timeout",
            Self::Ended => "ended",
        }
    }

    /// Whether nothing more will happen to the job.
    pub fn is_final(self) -> bool {
        self >= Self::Completed
    }
}

/// A job, as `lockstep jobs --json` prints it. Times are seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its id.
    pub id: JobId,
    /// Its name.
    pub name: String,
    /// Its user.
    pub uid: u32,
    /// Its state.
    pub state: JobState,
    /// Why it waits, or why it ended as it did.
    pub reason: Option<String>,
    /// Its priority.
    pub priority: i32,
    /// What it asked for.
    pub needs: Needs,
    /// Its time limit.
    pub time_limit_s: Option<u64>,
    /// Where it runs or ran.
    pub nodes: Vec<String>,
    /// When it was accepted or found.
    pub submitted_at: f64,
    /// When it last started.
    pub started_at: Option<f64>,
    /// When it ended.
    pub ended_at: Option<f64>,
    /// From its start to its end or now.
    pub elapsed_s: Option<f64>,
    /// How often it has been started.
    pub attempts: u32,
    /// As a shell has it, if that is known.
    pub exit_code: Option<u8>,
    /// Left out for all but its user and operators.
    pub detail: Option<JobDetail>,
}

/// What only a job's user and operators see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    /// Its command.
    pub command: String,
    /// Its comment.
    pub comment: Option<String>,
    /// Its output files, unless it was found.
    pub logs: Option<Logs>,
    /// How many ranks are in each phase, while it runs.
    pub phases: BTreeMap<Phase, u32>,
    /// That of its latest MPI world, while it runs.
    pub efficiency: Option<Efficiency>,
    /// Whether the efficiency is of all its ranks, and not estimated.
    pub exact: bool,
}

/// Whether the controller hears from a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    /// It does.
    Up,
    /// Not for now. Its jobs are taken to run on.
    Unreachable,
    /// Not for so long that its jobs were given up.
    Down,
}

/// A node, as `lockstep nodes --json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: NodeState,
    /// Whether it has been drained.
    pub drained: bool,
    /// Why it takes no new jobs, if it takes none.
    pub reason: Option<String>,
    /// Its cores.
    pub cores: u32,
    /// The sockets that they are on.
    pub sockets: u32,
    /// The NUMA nodes that they are on.
    pub numa_nodes: u32,
    /// Those that have a job.
    pub busy_cores: u32,
    /// Its memory.
    pub memory_bytes: u64,
    /// The part that jobs are counted as using.
    pub allocated_bytes: u64,
    /// Its jobs.
    pub jobs: Vec<JobId>,
    /// Its agent's release.
    pub version: String,
    /// The most by which its slices can be off the controller's clock.
    pub clock_error_s: Option<f64>,
}

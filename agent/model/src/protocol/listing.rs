//! Jobs and nodes as users see them. The field names are those of `--json` output.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::efficiency::Efficiency;
use crate::ids::JobId;
use crate::submission::{Logs, Needs};
use crate::totals::Phase;

/// A list of jobs: running ones, then queued ones in order, then those that ended most recently.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The jobs.
    pub jobs: Vec<JobInfo>,
    /// How many more jobs matched, beyond the limit.
    pub omitted: usize,
}

/// A job's state. The final states come last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// In the queue.
    #[default]
    Pending,
    /// The job's nodes are being prepared.
    Starting,
    /// Running under the scheduler.
    Running,
    /// Frozen until it is resumed.
    Suspended,
    /// An external job that has not been adopted.
    Observed,
    /// The job's processes are being ended.
    Completing,
    /// The command exited with 0.
    Completed,
    /// The command exited with another code, or the job lost a node.
    Failed,
    /// A user cancelled the job.
    Cancelled,
    /// The job reached its time limit.
    Timeout,
    /// An external job has ended. Its exit status is unknown.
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
    /// The job's id.
    pub id: JobId,
    /// The job's name.
    pub name: String,
    /// The job's user.
    pub uid: u32,
    /// The job's state.
    pub state: JobState,
    /// Why the job waits, or why it ended as it did.
    pub reason: Option<String>,
    /// The job's priority.
    pub priority: i32,
    /// The nodes, cores and memory that the job asked for.
    pub needs: Needs,
    /// The job's time limit.
    pub time_limit_s: Option<u64>,
    /// The nodes on which the job runs or ran.
    pub nodes: Vec<String>,
    /// When the job was accepted or, if it is external, first observed.
    pub submitted_at: f64,
    /// When the job last started.
    pub started_at: Option<f64>,
    /// When the job ended.
    pub ended_at: Option<f64>,
    /// The time from the job's start to its end, or to now.
    pub elapsed_s: Option<f64>,
    /// How often the job has been started.
    pub attempts: u32,
    /// The exit code as a shell would report it, if it is known.
    pub exit_code: Option<u8>,
    /// Present only for the job's user and for operators.
    pub detail: Option<JobDetail>,
}

/// What only a job's user and operators see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    /// The job's command.
    pub command: String,
    /// The job's comment.
    pub comment: Option<String>,
    /// The job's output files. `None` for an external job.
    pub logs: Option<Logs>,
    /// How many ranks are in each phase, while the job runs.
    pub phases: BTreeMap<Phase, u32>,
    /// The efficiency of the job's latest MPI world, while the job runs.
    pub efficiency: Option<Efficiency>,
    /// Whether `efficiency` covers all the job's ranks, and is not estimated.
    pub exact: bool,
}

/// The state of a node's connection to the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    /// The node's agent is connected.
    Up,
    /// The agent is disconnected. Its jobs are assumed to be running still.
    Unreachable,
    /// The agent has been disconnected for longer than the node timeout, so its jobs were given up.
    Down,
}

/// A node, as `lockstep nodes --json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The node's name.
    pub name: String,
    /// The node's state.
    pub state: NodeState,
    /// Whether the node has been drained.
    pub drained: bool,
    /// Why the node takes no new jobs, if it takes none.
    pub reason: Option<String>,
    /// The number of cores that the node offers.
    pub cores: u32,
    /// The number of sockets that those cores are on.
    pub sockets: u32,
    /// The number of NUMA nodes that those cores are on.
    pub numa_nodes: u32,
    /// The number of cores that have at least one job.
    pub busy_cores: u32,
    /// The node's memory.
    pub memory_bytes: u64,
    /// The memory that the scheduler has reserved for jobs.
    pub allocated_bytes: u64,
    /// The node's jobs.
    pub jobs: Vec<JobId>,
    /// The node's agent's release.
    pub version: String,
    /// The largest possible error of the node's time slices against the controller's clock.
    pub clock_error_s: Option<f64>,
}

//! The life cycle of a cluster's jobs, as orders to an agent and events from it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::ids::JobId;
use crate::job_result::JobResult;
use crate::launch_request::{LaunchRequest, Peer};
use crate::plan::Plans;
use crate::progress::Progress;
use crate::sharing_event::SharingEvent;
use crate::totals::Bucket;

/// An order from a cluster's controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClusterOrder {
    /// Start a keeper for this node's part of a job, but run nothing yet.
    Prepare(Box<LaunchRequest>),
    /// Run the job's command, now that all its nodes are prepared. Only the job's first node gets
    /// this order, and it runs the command once however often the order is repeated.
    Begin(JobId, Vec<Peer>),
    /// Give an external job an id.
    Track {
        /// The id.
        job: JobId,
        /// The agent's name for the job, from its [`ExternalJob`].
        local: String,
        /// Whether the job may be frozen.
        adopted: bool,
    },
    /// Replace the current plans.
    Plans(Plans),
    /// Thaw a job for good, and send it a signal.
    Signal {
        /// The job.
        job: JobId,
        /// The signal's number.
        signal: i32,
    },
    /// Thaw a job and kill all its processes.
    Kill(JobId),
    /// Drop a job: its result is on the controller's disk, or the controller does not know it.
    Forget(JobId),
    /// Send [`ClusterEvent::JobInventory`]. The uplink gives this order on each new connection.
    SendInventory,
}

/// An event from a cluster's agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClusterEvent {
    /// Every job that has a part on the node. `Ended` follows for each that has ended.
    JobInventory(Vec<InventoryEntry>),
    /// The job's keeper is ready, and listens at this address.
    Prepared(JobId, SocketAddr),
    /// The job could not be prepared, for this reason. Nothing of it is left on the node.
    Refused(JobId, String),
    /// The job's command has been started.
    Begun(JobId),
    /// An input for the scheduling policy, or a warning.
    Sharing(SharingEvent),
    /// Sent once a second.
    Heartbeat(Heartbeat),
    /// The node's part of a job has ended. Repeated on each new connection until `Forget`.
    Ended(Box<JobResult>),
}

impl From<SharingEvent> for ClusterEvent {
    fn from(event: SharingEvent) -> Self {
        Self::Sharing(event)
    }
}

/// One job in a node's inventory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryEntry {
    /// The job.
    pub job: JobId,
    /// Copied from the job's [`LaunchRequest`]. `None` for an external job.
    pub cluster: Option<u64>,
    /// Whether the job can be frozen.
    pub schedulable: bool,
    /// How the job asks to be scheduled.
    pub description: Description,
}

/// An agent's heartbeat, sent once a second. Empty fields are left out, since a controller parses
/// thousands of these each second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// The progress of each job that has ranks on the node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub jobs: BTreeMap<JobId, Progress>,
    /// The external jobs that have no id yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub external: Vec<ExternalJob>,
    /// A histogram of how late the job switches since the last heartbeat were, in nanoseconds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Bucket>,
}

/// One node's part of a job that Lockstep did not start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExternalJob {
    /// The agent's name for the job.
    pub local: String,
    /// Identifies the launch on all its nodes, among its user's jobs. Not every launcher gives one.
    pub key: Option<String>,
    /// The job's user.
    pub uid: u32,
    /// The name of its program.
    pub program: String,
    /// Its number of ranks on all nodes, if the launcher says.
    pub world_size: Option<u32>,
    /// The logical numbers of the cores on which its ranks may run.
    pub cores: Vec<u32>,
    /// For how many seconds its ranks have been observed.
    pub age_s: f64,
    /// Whether it belongs to a batch system such as Slurm.
    pub is_batch: bool,
}

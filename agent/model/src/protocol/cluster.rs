//! The messages between a controller and an agent.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{
    Bucket, Description, JobId, JobResult, LaunchRequest, Peer, Plans, Progress, SharingTotals,
    Time, UsageSample,
};

/// An order from the controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Start a job. [`ToController::Ended`] or [`ToController::LaunchFailed`] always follows.
    Launch(Launch),
    /// Replace the plans.
    Plans(Plans),
    /// Thaw a job for good and ask it to end.
    Signal {
        /// The job.
        job: JobId,
        /// The signal's number.
        signal: i32,
        /// When the agent's whole process group had the signal, if it did, as by Ctrl-C. A job
        /// that was in the group then does not get it again.
        group_signalled_at: Option<Time>,
    },
    /// Thaw a job and kill all its processes.
    Kill(JobId),
    /// Get ready for a part in a job, and run nothing yet.
    Prepare(Box<LaunchRequest>),
    /// All the job's nodes are ready. The first runs the command, once however often it is told.
    Begin(JobId, Vec<Peer>),
    /// Know a job that something else started by this id.
    Track {
        /// The id.
        job: JobId,
        /// As in its [`ExternalJob`](crate::ExternalJob).
        local: String,
        /// Whether it may be frozen.
        adopted: bool,
    },
    /// The job's [`JobResult`] is on the controller's disk, or the job is of no interest.
    Forget(JobId),
    /// Answered by [`ToController::JobInventory`].
    SendInventory,
}

/// A job to start, in the agent's directory and environment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// Its id.
    pub job: JobId,
    /// The program, looked up in `PATH`.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Whether it reads the agent's standard input, and not `/dev/null`.
    pub stdin: bool,
    /// What the user's flags say of it. Nothing overrides them.
    pub flagged: Description,
    /// What its environment says, as far as is known. Its ranks' own may say otherwise.
    pub inherited: Description,
}

/// A fact from an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToController {
    /// Whether a job can be frozen has changed. At first it cannot.
    Schedulable {
        /// The job.
        job: JobId,
        /// Whether it can now.
        schedulable: bool,
    },
    /// What a job says of itself, at its launch and whenever that changes.
    Described(JobId, Description),
    /// What jobs that share cores have done.
    UsageSample(UsageSample),
    /// What the agent has done. It comes before each [`Ended`](Self::Ended).
    Totals(SharingTotals),
    /// A job could not be started.
    LaunchFailed {
        /// The job.
        job: JobId,
        /// As a shell has it: 127 if the program is missing, else 126.
        exit_code: u8,
        /// The cause, for people.
        reason: String,
    },
    /// Something that the user should hear of.
    Warning(String),
    /// Every job that the agent has a part in. The conclusions of those that have ended follow.
    JobInventory(Vec<InventoryEntry>),
    /// It is ready for a job, whose keeper listens here.
    Prepared(JobId, SocketAddr),
    /// It cannot get ready, for this reason. Nothing of the job is left.
    Refused(JobId, String),
    /// The job's command has been started.
    Begun(JobId),
    /// A job has ended here. A cluster's agent repeats this until it is told to forget the job.
    Ended(Box<JobResult>),
    /// The news of each second.
    Heartbeat(Heartbeat),
}

/// A job of which an agent has a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryEntry {
    /// The job.
    pub job: JobId,
    /// As in its [`LaunchRequest`]. `None` for a job that was found.
    pub cluster: Option<u64>,
    /// Whether it can be frozen.
    pub schedulable: bool,
    /// What it says of itself.
    pub description: Description,
}

/// An agent's news of each second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// Its jobs that have ranks.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub jobs: BTreeMap<JobId, Progress>,
    /// Jobs that something else started, and that have no id yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<ExternalJob>,
    /// The switches since the last beat, by how many nanoseconds they were late.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Bucket>,
}

/// One node's part of a job that something else started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExternalJob {
    /// The agent's name for it.
    pub local: String,
    /// The same on each of its nodes, and for no other job of its user, if its launcher allows.
    pub key: Option<String>,
    /// Its user.
    pub uid: u32,
    /// The name of its program.
    pub program: String,
    /// How many ranks it has on all nodes, if its launcher says.
    pub world_size: Option<u32>,
    /// The logical numbers of the cores on which its ranks may run.
    pub cores: Vec<u32>,
    /// For how many seconds its ranks have been observed.
    pub age_s: f64,
    /// Whether a batch system is in charge of it.
    pub is_batch: bool,
}

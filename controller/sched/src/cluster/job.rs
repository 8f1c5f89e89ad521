//! What the controller knows of one job. These types are stored as JSON in `state.db`, so a renamed
//! field or variant must keep its stored name.

use std::net::SocketAddr;
use std::time::Duration;

use lockstep_model::{
    Description, JobId, JobState, Progress, StopWith, Submission, User, WaitReason,
};
use serde::{Deserialize, Serialize};

use super::node::NodeIndex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum JobPhase {
    #[default]
    Queued,
    /// The job's nodes are starting its keepers. The command has not run.
    Preparing,
    /// The order to begin may have been sent, so the command may have run.
    Running,
    Over,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum JobSource {
    #[default]
    Submitted,
    #[serde(rename = "Found")]
    External { key: Option<String>, adopted: bool },
}

/// A job of a cluster, submitted or external.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterJob {
    /// The job's id.
    pub id: JobId,
    /// The user who owns the job.
    pub user: User,
    /// What the user asked for.
    pub submission: Submission,
    /// The job's part on each of its nodes. The first node runs the command.
    pub parts: Vec<JobPart>,
    /// How often the job has been started.
    pub attempts: u32,
    pub(super) origin: JobSource,
    pub(super) phase: JobPhase,
    pub(super) suspended: bool,
    /// Set once the job is ending: its state when its last part has gone. `Pending` requeues it.
    #[serde(rename = "verdict")]
    pub(super) outcome: Option<JobState>,
    pub(super) reason: Option<String>,
    pub(super) exit_code: Option<u8>,
    pub(super) submitted_at: f64,
    pub(super) started_at: Option<f64>,
    pub(super) ended_at: Option<f64>,
    /// The size of the submission, which counts towards its user's limit in the queue.
    pub(super) bytes: usize,
    /// How many seconds of its time limit the job has used.
    pub(super) used_s: f64,
    #[serde(skip)]
    pub(super) wait: WaitReason,
    /// Whether the job's first node has confirmed that the command was started.
    #[serde(skip)]
    pub(super) begun: bool,
    /// After `SIGTERM`: the time left until the job is killed.
    #[serde(skip)]
    pub(super) grace: Option<Duration>,
    /// The description that the job's nodes read from its ranks' environment.
    #[serde(skip)]
    pub(super) from_ranks: Description,
}

/// A job's part on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobPart {
    /// The node's name.
    pub node: String,
    /// The node's index.
    #[serde(skip)]
    pub index: NodeIndex,
    /// The number of ranks on this node.
    pub ranks: u32,
    /// The logical numbers of the part's cores, ascending.
    pub cores: Vec<u32>,
    pub(super) memory_bytes: u64,
    /// The address of the part's keeper, once the keeper is ready.
    pub(super) address: Option<SocketAddr>,
    /// For an external job: the agent's name for it.
    pub(super) local: Option<String>,
    /// Whether the part has ended, or its node has been given up.
    pub(super) done: bool,
    /// For an external job: whether the agent has been told the job's id.
    #[serde(skip)]
    pub(super) tracked: bool,
    #[serde(skip)]
    pub(super) schedulable: bool,
    #[serde(skip)]
    pub(super) progress: Progress,
}

impl ClusterJob {
    pub(super) fn new(id: JobId, user: User, submission: Submission, submitted_at: f64) -> Self {
        Self {
            id,
            user,
            submission,
            parts: Vec::new(),
            attempts: 0,
            origin: JobSource::Submitted,
            phase: JobPhase::Queued,
            suspended: false,
            outcome: None,
            reason: None,
            exit_code: None,
            submitted_at,
            started_at: None,
            ended_at: None,
            bytes: 0,
            used_s: 0.0,
            wait: WaitReason::default(),
            begun: false,
            grace: None,
            from_ranks: Description::default(),
        }
    }

    /// The state that users see.
    pub fn state(&self) -> JobState {
        match (self.phase, self.outcome, &self.origin) {
            (JobPhase::Queued, ..) => JobState::Pending,
            (JobPhase::Over, outcome, _) => outcome.unwrap_or(JobState::Ended),
            (_, Some(_), _) => JobState::Completing,
            _ if self.suspended => JobState::Suspended,
            (_, _, JobSource::External { adopted: false, .. }) => JobState::Observed,
            (_, _, JobSource::Submitted) if !self.begun => JobState::Starting,
            _ => JobState::Running,
        }
    }

    /// Why the job waits, if it is queued.
    pub fn wait(&self) -> Option<WaitReason> {
        (self.phase == JobPhase::Queued).then_some(self.wait)
    }

    /// When the job ended, in Unix seconds.
    pub fn ended_at(&self) -> Option<f64> {
        self.ended_at
    }

    /// The progress of the job's ranks on all nodes, as of the last heartbeats.
    pub fn progress(&self) -> Progress {
        self.parts.iter().fold(Progress::default(), |sum, part| sum.and(&part.progress))
    }

    pub(super) fn description(&self) -> Description {
        self.submission.description.or(self.from_ranks)
    }

    /// Whether the job must not share its cores with any other job.
    pub(super) fn is_alone(&self) -> bool {
        self.submission.needs.exclusive || self.submission.description.stop() == StopWith::Never
    }

    /// Whether the scheduler counts the job's cores as taken. It ignores jobs that are only observed.
    pub(super) fn occupies(&self) -> bool {
        !matches!(self.origin, JobSource::External { adopted: false, .. })
    }

    pub(super) fn live_parts(&self) -> impl Iterator<Item = &JobPart> {
        self.parts.iter().filter(|part| !part.done)
    }

    pub(super) fn part_on(&mut self, node: NodeIndex) -> Option<&mut JobPart> {
        self.parts.iter_mut().find(|part| part.index == node && !part.done)
    }
}

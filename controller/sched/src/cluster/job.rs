//! What the controller knows of a job. It is stored as it is defined here.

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
    /// Its nodes are getting ready. Its command has not run.
    Preparing,
    /// Its command may have run.
    Running,
    Over,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum JobOrigin {
    #[default]
    Submitted,
    #[serde(rename = "Found")]
    External { key: Option<String>, adopted: bool },
}

/// A job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterJob {
    /// Its id.
    pub id: JobId,
    /// Whose it is.
    pub user: User,
    /// What was asked for.
    pub submission: Submission,
    /// Where it runs or ran. The first node runs the command.
    pub parts: Vec<JobPart>,
    /// How often it has been started.
    pub attempts: u32,
    pub(super) origin: JobOrigin,
    pub(super) phase: JobPhase,
    pub(super) suspended: bool,
    /// Once it is ending: what it will be when its last part has gone. `Pending` queues it again.
    #[serde(rename = "verdict")]
    pub(super) outcome: Option<JobState>,
    pub(super) reason: Option<String>,
    pub(super) exit_code: Option<u8>,
    pub(super) submitted_at: f64,
    pub(super) started_at: Option<f64>,
    pub(super) ended_at: Option<f64>,
    /// The size of its request.
    pub(super) bytes: usize,
    /// How much of its time limit it has used.
    pub(super) used_s: f64,
    #[serde(skip)]
    pub(super) wait: WaitReason,
    /// Whether its first node has said that the command was started.
    #[serde(skip)]
    pub(super) begun: bool,
    /// How long it has left to end by itself.
    #[serde(skip)]
    pub(super) grace: Option<Duration>,
    /// What its ranks have said of it.
    #[serde(skip)]
    pub(super) from_ranks: Description,
}

/// A job's part on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobPart {
    /// The node's name.
    pub node: String,
    /// The node.
    #[serde(skip)]
    pub index: NodeIndex,
    /// How many ranks it has.
    pub ranks: u32,
    /// The logical numbers of its cores, ascending.
    pub cores: Vec<u32>,
    pub(super) memory_bytes: u64,
    /// Its keeper's, once that is ready.
    pub(super) address: Option<SocketAddr>,
    /// The agent's name for a job that it found.
    pub(super) local: Option<String>,
    /// Whether nothing of it is left on the node, or the node has been given up.
    pub(super) done: bool,
    /// Whether the agent knows a found job by our id.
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
            origin: JobOrigin::Submitted,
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

    /// As users see it.
    pub fn state(&self) -> JobState {
        match (self.phase, self.outcome, &self.origin) {
            (JobPhase::Queued, ..) => JobState::Pending,
            (JobPhase::Over, outcome, _) => outcome.unwrap_or(JobState::Ended),
            (_, Some(_), _) => JobState::Completing,
            _ if self.suspended => JobState::Suspended,
            (_, _, JobOrigin::External { adopted: false, .. }) => JobState::Observed,
            (_, _, JobOrigin::Submitted) if !self.begun => JobState::Starting,
            _ => JobState::Running,
        }
    }

    /// Why it waits, if it does.
    pub fn wait(&self) -> Option<WaitReason> {
        (self.phase == JobPhase::Queued).then_some(self.wait)
    }

    /// When it ended, in seconds since 1970.
    pub fn ended_at(&self) -> Option<f64> {
        self.ended_at
    }

    /// Its ranks on all nodes, as of their last beats.
    pub fn progress(&self) -> Progress {
        self.parts.iter().fold(Progress::default(), |sum, part| sum.and(&part.progress))
    }

    pub(super) fn description(&self) -> Description {
        self.submission.description.or(self.from_ranks)
    }

    /// Whether no other job may have its cores.
    pub(super) fn is_alone(&self) -> bool {
        self.submission.needs.exclusive || self.submission.description.stop() == StopWith::Never
    }

    /// Whether the scheduler counts its cores as taken.
    pub(super) fn occupies(&self) -> bool {
        !matches!(self.origin, JobOrigin::External { adopted: false, .. })
    }

    pub(super) fn live_parts(&self) -> impl Iterator<Item = &JobPart> {
        self.parts.iter().filter(|part| !part.done)
    }

    pub(super) fn part_on(&mut self, node: NodeIndex) -> Option<&mut JobPart> {
        self.parts.iter_mut().find(|part| part.index == node && !part.done)
    }
}

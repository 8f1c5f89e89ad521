//! What the controller knows of one node.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_model::{Hardware, JobId, NodeState};
use serde::{Deserialize, Serialize};

/// A node's place among those that the controller has heard of since it started.
pub type NodeIndex = usize;

/// What is stored of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    /// Its name.
    pub name: String,
    /// What it offers.
    pub hardware: Hardware,
    pub(super) identity: String,
    pub(super) version: String,
    pub(super) only_user: Option<u32>,
    /// Why it was drained.
    pub(super) drained: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// For this long.
    Absent(Duration),
    /// Connected, after that absence, but it has yet to say which jobs it has.
    Joining(Duration),
    Up,
    Down,
    /// It keeps its index, in case it comes back.
    Removed,
}

pub(super) struct Node {
    pub(super) record: NodeRecord,
    pub(super) link: Link,
    /// Those with a part here that is not done.
    pub(super) jobs: BTreeSet<JobId>,
    /// Those that it has, and should not.
    pub(super) strays: BTreeSet<JobId>,
    /// For how much longer it rests, and why.
    pub(super) rest: Option<(Duration, String)>,
    /// How many beats it has sent on this connection.
    pub(super) beats: u32,
    pub(super) clock_error: Option<Duration>,
}

impl Node {
    pub(super) fn is_up(&self) -> bool {
        self.link == Link::Up
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Up | Link::Joining(_))
    }

    pub(super) fn is_removed(&self) -> bool {
        self.link == Link::Removed
    }

    /// As its agent last said.
    pub(super) fn runs_as_root(&self) -> bool {
        self.record.only_user.is_none() && !self.record.hardware.cores.is_empty()
    }

    pub(super) fn forget(&mut self) {
        self.record = NodeRecord { name: self.record.name.clone(), ..NodeRecord::default() };
        (self.link, self.rest) = (Link::Removed, None);
    }

    pub(super) fn state(&self) -> NodeState {
        match self.link {
            Link::Up => NodeState::Up,
            Link::Absent(_) | Link::Joining(_) => NodeState::Unreachable,
            Link::Down | Link::Removed => NodeState::Down,
        }
    }

    /// Why it takes no new jobs.
    pub(super) fn obstacle(&self) -> Option<String> {
        let stray = self
            .strays
            .first()
            .map(|job| format!("it still has a job {job} that is not this controller's"));
        let absent = (!self.is_up()).then(|| "its agent is not connected".to_owned());
        self.record.drained.clone().or(absent).or(stray).or_else(|| Some(self.rest.clone()?.1))
    }
}

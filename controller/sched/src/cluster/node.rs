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
pub(super) enum NodeConnection {
    /// For this long.
    Absent(Duration),
    /// Connected, after that absence, but it has yet to say which jobs it has.
    Joining(Duration),
    Up,
    Down,
    /// It keeps its index, in case it comes back.
    Removed,
}

pub(super) struct ClusterNode {
    pub(super) record: NodeRecord,
    pub(super) connection: NodeConnection,
    /// Those with a part here that is not done.
    pub(super) jobs: BTreeSet<JobId>,
    /// Those that it has, and should not.
    pub(super) unexpected_jobs: BTreeSet<JobId>,
    /// For how much longer it rests, and why.
    pub(super) cooldown: Option<(Duration, String)>,
    /// How many beats it has sent on this connection.
    pub(super) heartbeats: u32,
    pub(super) clock_error: Option<Duration>,
}

impl ClusterNode {
    pub(super) fn is_up(&self) -> bool {
        self.connection == NodeConnection::Up
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.connection, NodeConnection::Up | NodeConnection::Joining(_))
    }

    pub(super) fn is_removed(&self) -> bool {
        self.connection == NodeConnection::Removed
    }

    /// As its agent last said.
    pub(super) fn runs_as_root(&self) -> bool {
        self.record.only_user.is_none() && !self.record.hardware.cores.is_empty()
    }

    pub(super) fn forget(&mut self) {
        self.record = NodeRecord { name: self.record.name.clone(), ..NodeRecord::default() };
        (self.connection, self.cooldown) = (NodeConnection::Removed, None);
    }

    pub(super) fn state(&self) -> NodeState {
        match self.connection {
            NodeConnection::Up => NodeState::Up,
            NodeConnection::Absent(_) | NodeConnection::Joining(_) => NodeState::Unreachable,
            NodeConnection::Down | NodeConnection::Removed => NodeState::Down,
        }
    }

    /// Why it takes no new jobs.
    pub(super) fn unavailable_reason(&self) -> Option<String> {
        let unexpected = self
            .unexpected_jobs
            .first()
            .map(|job| format!("it still has a job {job} that is not this controller's"));
        let absent = (!self.is_up()).then(|| "its agent is not connected".to_owned());
        self.record
            .drained
            .clone()
            .or(absent)
            .or(unexpected)
            .or_else(|| Some(self.cooldown.clone()?.1))
    }
}

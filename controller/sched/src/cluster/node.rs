//! What the controller knows of one node.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_model::{Hardware, JobId, NodeState};
use serde::{Deserialize, Serialize};

/// A node's position in the controller's list. It is stable only until the controller restarts.
pub type NodeIndex = usize;

/// What is stored of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    /// The node's name.
    pub name: String,
    /// The cores and memory that the node offers.
    pub hardware: Hardware,
    pub(super) identity: String,
    pub(super) version: String,
    pub(super) only_user: Option<u32>,
    /// The reason for draining the node, if it is drained.
    pub(super) drained: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeConnection {
    /// Disconnected for this long.
    Absent(Duration),
    /// Connected after an absence of this length, but the job inventory has not arrived yet.
    Joining(Duration),
    Up,
    /// Absent for longer than the node timeout.
    Down,
    /// Removed by an operator. The node keeps its index, in case it joins again.
    Removed,
}

pub(super) struct ClusterNode {
    pub(super) record: NodeRecord,
    pub(super) connection: NodeConnection,
    /// The jobs that have an unfinished part on this node.
    pub(super) jobs: BTreeSet<JobId>,
    /// Jobs that the node reported, but that this controller has not placed there.
    pub(super) unexpected_jobs: BTreeSet<JobId>,
    /// For how much longer the node gets no new jobs after a failure, and that failure's reason.
    pub(super) cooldown: Option<(Duration, String)>,
    /// The number of heartbeats on the current connection.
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

    /// Whether the node's agent ran as root when it last joined.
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

    /// Why the node takes no new jobs, if it takes none.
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

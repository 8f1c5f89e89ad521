//! What a node is told in order to start its part of a job.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Core, Description, JobId, Logs, Script, User};

/// One node's part in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The node.
    pub node: String,
    /// How many ranks run there.
    pub ranks: u32,
    /// Its cores.
    pub cores: Vec<Core>,
}

/// Where a job runs. Its processes find it in the file that `LOCKSTEP_ALLOCATION` names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// The first node runs the command, and lists all; any other lists only itself.
    pub shares: Vec<Share>,
    /// Cores for each rank.
    pub cores_per_rank: u32,
    /// Whether the job asked for ranks, and not only for nodes and cores.
    pub has_ranks: bool,
}

/// All that a node needs to take part in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchRequest {
    /// The job.
    pub job: JobId,
    /// Names the controller's store, since another store gives out the same ids.
    pub cluster: u64,
    /// Random, and the same on all the job's nodes.
    pub token: u64,
    /// Whose it is.
    pub user: User,
    /// What it runs.
    pub script: Script,
    /// Set on the node that runs the command.
    pub logs: Option<Logs>,
    /// Whether an earlier attempt has written to them.
    pub is_repeat: bool,
    /// What it says of itself.
    pub description: Description,
    /// This node's share comes first.
    pub allocation: Allocation,
    /// The most memory that it may use here.
    pub memory_bytes: Option<u64>,
    /// The key by which its nodes know each other.
    pub key: String,
    /// Where its keeper listens for them. The agent sets it.
    pub address: IpAddr,
}

impl LaunchRequest {
    /// The kernel's numbers for the job's hardware threads on this node.
    pub fn cpus(&self) -> Vec<usize> {
        let own = self.allocation.shares.iter().take(1).flat_map(|share| &share.cores);
        own.flat_map(|core| &core.cpus).copied().collect()
    }
}

/// One of a job's nodes, as the others reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// Its name.
    pub node: String,
    /// Where the job's keeper listens.
    pub address: SocketAddr,
}

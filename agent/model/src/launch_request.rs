//! What a node is told in order to start its part of a job.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::hardware::Core;
use crate::ids::JobId;
use crate::submission::{Logs, Script, User};

/// One node's part in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The node.
    pub node: String,
    /// The number of the job's ranks on that node.
    pub ranks: u32,
    /// The job's cores on that node.
    pub cores: Vec<Core>,
}

/// Where a job runs. Its processes find it in the file that `LOCKSTEP_ALLOCATION` names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// On the job's first node, every node's share. On any other node, only its own.
    pub shares: Vec<Share>,
    /// Cores for each rank.
    pub cores_per_rank: u32,
    /// Whether the job asked for ranks, and not only for nodes and cores.
    pub has_ranks: bool,
}

/// Everything that a node needs to start its part of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchRequest {
    /// The job.
    pub job: JobId,
    /// The id of the controller's store. Job ids are unique only within one store.
    pub cluster: u64,
    /// A random number that makes the job's paths unguessable. It is the same on all its nodes.
    pub token: u64,
    /// The user who owns the job.
    pub user: User,
    /// The job's command and environment.
    pub script: Script,
    /// Where the output goes. Set only on the node that runs the command.
    pub logs: Option<Logs>,
    /// Whether an earlier attempt of the job has already written to the output files.
    pub is_repeat: bool,
    /// How the job asks to be scheduled.
    pub description: Description,
    /// The job's nodes and cores. This node's share comes first.
    pub allocation: Allocation,
    /// The job's memory limit on this node.
    pub memory_bytes: Option<u64>,
    /// The TLS key with which the job's keepers authenticate one another.
    pub key: String,
    /// The address on which this node's keeper listens. The agent fills it in.
    pub address: IpAddr,
}

impl LaunchRequest {
    /// The kernel's numbers for the job's hardware threads on this node.
    pub fn cpus(&self) -> Vec<usize> {
        let own = self.allocation.shares.iter().take(1).flat_map(|share| &share.cores);
        own.flat_map(|core| &core.cpus).copied().collect()
    }
}

/// One of a job's nodes, with the address at which its other nodes reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// The node's name.
    pub node: String,
    /// Where the job's keeper listens.
    pub address: SocketAddr,
}

//! Why a job is still in the queue.

use serde::{Deserialize, Serialize};

/// Why a job is in the queue. The scheduler relies on the order of the variants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaitReason {
    /// Jobs ahead of it in the queue come first.
    #[default]
    Priority,
    /// The job is next, and waits for free cores.
    Cores,
    /// There are enough cores for the job, but too little memory.
    Memory,
    /// The job would fit if all the nodes with free capacity could reach one another.
    Network,
    /// The job would fit if no node were down or drained.
    Nodes,
    /// The job would not fit even on an idle cluster with every node up.
    TooLarge,
}

impl WaitReason {
    /// Every reason.
    pub const ALL: [Self; 6] =
        [Self::Priority, Self::Cores, Self::Memory, Self::Network, Self::Nodes, Self::TooLarge];

    /// The name used in metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Priority => "priority",
            Self::Cores => "cores",
            Self::Memory => "memory",
            Self::Network => "network",
            Self::Nodes => "nodes",
            Self::TooLarge => "too_large",
        }
    }

    /// The reason as `lockstep jobs` shows it.
    pub const fn explanation(self) -> &'static str {
        match self {
            Self::Priority => "waiting behind jobs that come first",
            Self::Cores => "waiting for cores",
            Self::Memory => "waiting for memory",
            Self::Network => "waiting for enough nodes on one network of the topology",
            Self::Nodes => "waiting for nodes that are down or drained",
            Self::TooLarge => "it needs more than the nodes that have joined can give",
        }
    }
}

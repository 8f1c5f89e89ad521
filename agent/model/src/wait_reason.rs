//! Why a job is still in the queue.

use serde::{Deserialize, Serialize};

/// Why a job is in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaitReason {
    /// Others come first.
    #[default]
    Priority,
    /// It is next.
    Cores,
    /// It would have cores.
    Memory,
    /// It would fit if all the nodes with room could reach one another.
    Network,
    /// It would fit if all nodes took jobs.
    Nodes,
    /// It would not even then.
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

    /// For people.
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

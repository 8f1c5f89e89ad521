//! The process from which a job's other processes descend.

use std::process::Child;

use lockstep_sys::process::family;
use procfs::process::Stat;
use tokio::sync::mpsc::UnboundedSender;

use crate::keeper::{KeeperOrder, KeeperStatus};

/// The root of a job's process tree. It also tells the three kinds of job apart.
pub(crate) enum Leader {
    /// A child job's command. It is reaped only when the job is reported, so that its pid cannot
    /// be reused while we may still signal it.
    Child(Child),
    /// A managed job's keeper.
    Keeper(KeeperHandle),
    /// An external job has no leader that we know: only its ranks are visible.
    External {
        /// The observer's name for the job.
        local: String,
        /// Whether the job may be frozen.
        adopted: bool,
    },
}

impl Leader {
    /// The leader's pid.
    pub(super) fn id(&self) -> Option<u32> {
        match self {
            Self::Child(child) => Some(child.id()),
            Self::Keeper(keeper) => Some(keeper.pid),
            Self::External { .. } => None,
        }
    }

    /// The job's processes that descend from the leader. A keeper is not one of them.
    pub(super) fn family(&self) -> Vec<Stat> {
        let all = self.id().map(family).unwrap_or_default();
        all.into_iter().skip(matches!(self, Self::Keeper(_)).into()).collect()
    }

    /// The id of the controller's store that a managed job belongs to.
    pub(super) fn cluster(&self) -> Option<u64> {
        match self {
            Self::Keeper(keeper) => Some(keeper.cluster),
            Self::Child(_) | Self::External { .. } => None,
        }
    }
}

/// The supervisor's connection to one keeper.
pub(crate) struct KeeperHandle {
    pub(super) pid: u32,
    pub(super) orders: UnboundedSender<KeeperOrder>,
    pub(super) cluster: u64,
    /// Whether the keeper was started by an earlier agent process.
    pub(super) is_inherited: bool,
    /// The last status that the keeper sent.
    pub(super) status: KeeperStatus,
}

impl KeeperHandle {
    pub(super) fn is_ready(&self) -> bool {
        self.status.address.is_some()
    }

    pub(super) fn tell(&self, order: KeeperOrder) {
        // This fails only if the keeper has died, which its connection reports separately.
        let _ = self.orders.send(order);
    }
}

//! What a rank's report holds beyond its totals: traffic, call sites, phases and a timeline.

use std::collections::BTreeMap;

use lockstep_abi::ThreadBlock;
use lockstep_sys::schedstat::SchedstatFile;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

pub(crate) use super::call_sites::SiteSums;
pub(crate) use super::phase_series::{PhaseSteps, TimeClass};
pub(crate) use super::timeline::Tracer;
pub(crate) use super::traffic::MessageSums;
use crate::account::thread::ThreadAccount;
pub(crate) use crate::service::resolver::{Inspected, Inspection};
pub(crate) use crate::service::symbolize::{SiteNames, UnnamedSites};

/// The most keys that a rank keeps in any one map, whatever its threads have written.
pub(crate) const MAX_KEYS: usize = 2048;

/// The value for a key, unless the key is new and the map is full.
pub(crate) fn room_for<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, key: K) -> Option<&mut V> {
    (map.len() < MAX_KEYS || map.contains_key(&key)).then(|| map.entry(key).or_default())
}

/// What some threads' tables hold.
#[derive(Clone, Default)]
pub(crate) struct Gathered {
    pub messages: MessageSums,
    pub sites: SiteSums,
}

impl Gathered {
    pub fn add(&mut self, block: &ThreadBlock, account: &ThreadAccount, now: u64) {
        self.messages.add(block, account);
        self.sites.add(block, account, now);
    }
}

/// Where a rank's first thread may run, and how long it has waited to.
pub(crate) struct Placement {
    pub cpus: Vec<u32>,
    statistics: SchedstatFile,
    /// At the rank's start, and at the last look.
    queued_ns: Option<[u64; 2]>,
}

impl Placement {
    pub fn of(pid: u32) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(pid.cast_signed())).unwrap_or_default();
        let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let statistics = SchedstatFile::open(pid, pid);
        Self {
            cpus: cpus.map(|cpu| cpu as u32).collect(),
            queued_ns: statistics.read().map(|it| [it.queued_ns; 2]),
            statistics,
        }
    }

    pub fn look(&mut self) {
        if let (Some([_, last]), Some(now)) = (&mut self.queued_ns, self.statistics.read()) {
            *last = now.queued_ns;
        }
    }

    pub fn queued_ns(&self) -> Option<u64> {
        self.queued_ns.map(|[first, last]| last.saturating_sub(first))
    }
}

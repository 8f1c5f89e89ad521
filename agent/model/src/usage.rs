//! What an agent measures while jobs share its cores.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ids::JobId;
use crate::time::Time;
use crate::totals::Bucket;

/// The usage of some of an agent's jobs at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageSample {
    /// When the sample was taken.
    pub at: Time,
    /// How many cores the jobs share.
    pub cores: u32,
    /// The memory that the jobs share, if it is known.
    #[serde(default)]
    pub memory: Option<SharedMemory>,
    /// The jobs that were sampled.
    pub jobs: BTreeMap<JobId, JobUsage>,
}

impl UsageSample {
    /// The usual time between samples. A cluster with many nodes uses a longer one.
    pub const INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);
}

/// A node's memory, or the part of it that its agent's cgroup may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedMemory {
    /// All of it.
    pub total_bytes: u64,
    /// What can still be allocated without swapping.
    pub available_bytes: u64,
}

impl SharedMemory {
    /// The share that is still available.
    pub fn available(self) -> f64 {
        self.available_bytes as f64 / self.total_bytes.max(1) as f64
    }
}

/// A job's cumulative usage. Two readings can be subtracted if they have the same number of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobUsage {
    /// The number of running ranks that the figures cover, or 0 if they cover the whole command.
    pub ranks: u32,
    /// Seconds in which the job was not frozen for another job, as a mean over ranks.
    pub running_s: f64,
    /// Processor seconds, summed over processes.
    pub cpu_s: f64,
    /// Seconds in MPI, summed over ranks.
    pub mpi_s: f64,
    /// The part of `mpi_s` for which ranks were parked.
    pub parked_s: f64,
    /// MPI calls other than polls, summed over ranks.
    pub calls: u64,
    /// Those of functions that are rare enough to have been counted one by one. This is the measure
    /// of the job's progress.
    #[serde(default)]
    pub steady_calls: u64,
    /// Seconds in such functions and in polls, summed over ranks. Parking can use only those.
    #[serde(default)]
    pub steady_s: f64,
    /// Seconds in calls for which `calls` has only a lower bound, summed over ranks.
    #[serde(default)]
    pub uncounted_s: f64,
    /// About how many steady calls one step of the program makes.
    pub calls_per_step: u32,
    /// Whether every call was counted. Estimates of `calls` come late, and can fall.
    pub exact: bool,
    /// Whether MPI is starting or ending. The job is then busy, though it uses little CPU time.
    pub in_transit: bool,
    /// The job's resident memory now.
    #[serde(default)]
    pub rss_bytes: u64,
}

impl JobUsage {
    /// The probes that parking needs cost too much above this many calls a second in one rank.
    pub const MAX_CALL_RATE: f64 = 12_000.0;
}

/// What an agent has done to share its cores, since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharingTotals {
    /// How often the agent switched between jobs.
    pub switches: u64,
    /// A histogram of the time from when a switch was due until its last freeze or thaw was written.
    pub switch_latency_ns: Vec<Bucket>,
    /// How often the agent parked a rank.
    pub parks: u64,
    /// The parks that no wake-up ended, and that lasted until their deadline.
    pub missed_deadlines: u64,
}

impl SharingTotals {
    /// The latency histogram of the switches since `earlier`.
    pub fn switches_since(&self, earlier: &Self) -> Vec<Bucket> {
        let more = |&Bucket { below, count }: &Bucket| {
            let before = earlier.switch_latency_ns.iter().find(|bucket| bucket.below == below);
            Bucket { below, count: count.saturating_sub(before.map_or(0, |bucket| bucket.count)) }
        };
        self.switch_latency_ns.iter().map(more).filter(|bucket| bucket.count > 0).collect()
    }

    /// Counts a switch.
    pub fn add_switch(&mut self, latency: std::time::Duration) {
        let below = (latency.as_nanos().min((1 << 39) - 1) as u64 + 1).next_power_of_two();
        let buckets = &mut self.switch_latency_ns;
        match buckets.binary_search_by_key(&below, |bucket| bucket.below) {
            Ok(index) => buckets[index].count += 1,
            Err(index) => buckets.insert(index, Bucket { below, count: 1 }),
        }
        self.switches += 1;
    }
}

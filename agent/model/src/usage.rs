//! What an agent measures while jobs share its cores.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bucket, JobId, Time};

/// Some of an agent's jobs, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageSample {
    /// When it was taken.
    pub at: Time,
    /// How many cores the jobs share.
    pub cores: u32,
    /// The jobs that were looked at.
    pub jobs: BTreeMap<JobId, JobUsage>,
}

impl UsageSample {
    /// How often one is taken, unless there are too many nodes for that.
    pub const INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);
}

/// A job's running totals. Two can be subtracted if they have the same number of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobUsage {
    /// The running ranks that the figures are of, or 0 if they are of the whole command.
    pub ranks: u32,
    /// Seconds in which it was allowed to run; the mean over ranks.
    pub running_s: f64,
    /// Processor seconds, summed over processes.
    pub cpu_s: f64,
    /// Seconds in MPI, summed over ranks.
    pub mpi_s: f64,
    /// The part of `mpi_s` for which they were parked.
    pub parked_s: f64,
    /// MPI calls other than polls, summed over ranks: the measure of its progress.
    pub calls: u64,
    /// About how many of those calls one step of the program makes.
    pub calls_per_step: u32,
    /// Whether every call was counted. Estimates of `calls` come up to two seconds late.
    pub exact: bool,
    /// Whether MPI is starting or ending, in which a job has work but uses little processor time.
    pub in_transit: bool,
}

/// What an agent has done to share its cores, since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharingTotals {
    /// The times that it froze or thawed jobs for a turn.
    pub switches: u64,
    /// From when each was due until its last freeze or thaw was written.
    pub switch_latency_ns: Vec<Bucket>,
    /// The times that it parked a rank.
    pub parks: u64,
    /// The parks that lasted until their deadline.
    pub missed_deadlines: u64,
}

impl SharingTotals {
    /// The switches that `earlier` does not have, by their latency.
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

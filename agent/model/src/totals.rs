//! What was observed of a job. Ranks appear in the JSON report as they are defined here.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::accuracy::Accuracy;
use crate::detail::{CallSite, PhaseSeries, Traffic};
use crate::timeline::Timeline;

/// How a rank is observed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// Uprobes and the sampler.
    Ebpf,
    /// The preloaded library.
    Pmpi,
}

impl Route {
    /// The name used in flags, reports and metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Pmpi => "pmpi",
        }
    }
}

/// What a rank is doing.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// In `MPI_Init`.
    #[default]
    Starting,
    /// Running outside MPI.
    Computing,
    /// In a call that moves data and has not lasted long.
    Communicating,
    /// In a call that waits for others.
    Waiting,
    /// In MPI-IO, or blocked on a disk.
    Io,
    /// Asleep outside MPI.
    Idle,
    /// Frozen by Lockstep.
    Frozen,
    /// In or past `MPI_Finalize`, or dead.
    Finished,
}

impl Phase {
    /// Every phase.
    pub const ALL: [Self; 8] = [
        Self::Starting,
        Self::Computing,
        Self::Communicating,
        Self::Waiting,
        Self::Io,
        Self::Idle,
        Self::Frozen,
        Self::Finished,
    ];

    /// The name used in metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Computing => "computing",
            Self::Communicating => "communicating",
            Self::Waiting => "waiting",
            Self::Io => "io",
            Self::Idle => "idle",
            Self::Frozen => "frozen",
            Self::Finished => "finished",
        }
    }
}

/// A rank's outermost calls of one function. While it runs, `bytes` can become unknown, and it
/// and `count` fall only when an estimate becomes a lower bound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallTotals {
    /// Calls begun.
    pub count: u64,
    /// Seconds inside them, without frozen time.
    pub time_s: f64,
    /// Send counts times their types' sizes. `None` for receives, and if any size was unknown.
    pub bytes: Option<u64>,
    /// Whether every call was counted and timed. If not, the other fields are estimates.
    pub exact: bool,
    /// Whether calls were missed and cannot be estimated, so `count` and `bytes` are lower bounds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub at_least: bool,
}

/// The calls with a value from half of `below` up to, and not including, `below`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// A power of two. The bucket of 2³⁹ also holds all larger values.
    pub below: u64,
    /// The number of calls.
    pub count: u64,
}

/// Distributions over the calls that were seen one by one. Empty buckets are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KindHistograms {
    /// Nanoseconds a call.
    pub duration_ns: Vec<Bucket>,
    /// Bytes a call, where known.
    pub size_bytes: Vec<Bucket>,
}

/// One rank, from the end of `MPI_Init` to the start of `MPI_Finalize`, its death, or now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankTotals {
    /// The rank in `MPI_COMM_WORLD`, as its launcher gave it; 0 without a launcher.
    pub rank: u32,
    /// Which of the job's MPI worlds it is in, from 0: a script can call `mpirun` many times.
    pub world: u32,
    /// The machine's name.
    pub host: String,
    /// The process on that machine.
    pub pid: u32,
    /// What it is doing now.
    #[serde(skip)]
    pub phase: Phase,
    /// Seconds in all.
    pub wall_s: f64,
    /// Seconds in which any thread was inside MPI, without frozen time.
    pub mpi_s: f64,
    /// Seconds frozen for other jobs' slices or by suspension.
    pub frozen_s: f64,
    /// Seconds frozen while it waited in MPI. They are part of `mpi_s`.
    pub parked_s: f64,
    /// Seconds that probes, the sampler or the PMPI library took from it.
    pub overhead_s: f64,
    /// Whether `mpi_s` and every entry of `calls` are exact.
    pub exact: bool,
    /// Whether observation began late, so that earlier time and calls are missing.
    pub partial: bool,
    /// Whether it reached `MPI_Finalize` or `MPI_Abort`.
    pub finalized: bool,
    /// Seconds for which it and all the job's other ranks on its machine have each been in one call.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub stalled_s: f64,
    /// By C name, such as `MPI_Send`.
    pub calls: BTreeMap<String, CallTotals>,
    /// By kind of call, such as `send` or `collective`.
    pub histograms: BTreeMap<String, KindHistograms>,
    /// The CPUs on which its first thread was allowed after `MPI_Init`, by the kernel's numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cpus: Vec<u32>,
    /// Seconds in which that thread could run and had no CPU, if the kernel counts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runqueue_s: Option<f64>,
    /// Whom it sent to. This and the next two are filled once it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// Where it spent the most time in MPI, the greatest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub call_sites: Vec<CallSite>,
    /// How its time was divided as it went by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phases: Option<PhaseSeries>,
    /// Its calls one by one, if they were traced. They stay in the process that observed them.
    #[serde(skip)]
    pub timeline: Option<Arc<Timeline>>,
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

impl RankTotals {
    /// The accuracy of this rank's times.
    pub fn accuracy(&self) -> Accuracy {
        if self.partial { Accuracy::Incomplete } else { Accuracy::exact_if(self.exact) }
    }

    /// Seconds in which the rank was allowed to run.
    pub fn running_s(&self) -> f64 {
        (self.wall_s - self.frozen_s).max(0.0)
    }

    /// Seconds spent neither in MPI nor frozen.
    pub fn useful_s(&self) -> f64 {
        (self.running_s() - self.mpi_s).max(0.0)
    }
}

/// A process that has an MPI library but could not be observed, or that starts ranks elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unobserved {
    /// The process.
    pub pid: u32,
    /// One of a few fixed words, such as `unreadable`, fit for a metric label.
    pub cause: String,
    /// The same for people, with the details.
    pub reason: String,
}

impl Unobserved {
    /// The cause for a launcher whose ranks are out of sight.
    pub const ELSEWHERE: &str = "elsewhere";
}

/// A job's ranks on one machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobTotals {
    /// The name of the ranks' program, once there is a rank.
    pub program: Option<String>,
    /// How the ranks were observed, once there is a rank.
    pub route: Option<Route>,
    /// The size of the largest world, if the launcher gave it. Ranks may be on other machines.
    pub world_size: Option<u32>,
    /// In order of world and rank.
    pub ranks: Vec<RankTotals>,
    /// Processes that are missing from `ranks`, with the reason.
    pub unobserved: Vec<Unobserved>,
    /// Processor seconds that the agent spent on observing this job.
    pub agent_cpu_s: f64,
}

impl JobTotals {
    /// The ranks of each MPI world, the earliest world first.
    pub fn worlds(&self) -> impl DoubleEndedIterator<Item = &[RankTotals]> {
        self.ranks.chunk_by(|a, b| a.world == b.world)
    }

    /// Seconds for which every rank that has not finished has been in one call, or 0.
    pub fn stalled_s(&self) -> f64 {
        let running = self.ranks.iter().filter(|rank| rank.phase != Phase::Finished);
        running.map(|rank| rank.stalled_s).reduce(f64::min).unwrap_or(0.0)
    }

    /// The cost of observing, agent included, as a fraction of the ranks' time.
    pub fn overhead(&self) -> Option<f64> {
        let running: f64 = self.ranks.iter().map(RankTotals::running_s).sum();
        let in_ranks: f64 = self.ranks.iter().map(|rank| rank.overhead_s).sum();
        (running > 0.0).then(|| ((in_ranks + self.agent_cpu_s) / running).min(1.0))
    }
}

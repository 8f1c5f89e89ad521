//! What the observer measured of a job's ranks: its output, which is sent to the controller and
//! stored there. The report's JSON is a separate type, in `lockstep-report`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::accuracy::Accuracy;
use crate::core_time::{CoreTime, TimePart};
use crate::detail::{CallSite, FileBytes, FunctionTime, PhaseSeries, Threading, Traffic};
use crate::inspection::RankInspection;
use crate::lending::Lending;
use crate::timeline::Timeline;

/// How a rank is observed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// Uprobes and the sampler.
    Ebpf,
    /// The preloaded PMPI library.
    Pmpi,
    /// The sampler alone, which times calls and does not count them.
    Sample,
}

impl Route {
    /// The name used in flags, reports and metric labels.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Pmpi => "pmpi",
            Self::Sample => "sample",
        }
    }
}

/// Why a rank on the eBPF route had no probes for part or all of its run, so that the sampler stood
/// in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WithoutProbes {
    /// The rank, or another process with its MPI library, was being traced with ptrace.
    Debugger,
    /// The node's limit on classic uprobes was reached.
    Limit,
    /// The agent was stopped.
    AgentStopped,
}

impl WithoutProbes {
    /// The cause as a clause for people.
    pub const fn reason(self) -> &'static str {
        match self {
            Self::Debugger => "a debugger was attached",
            Self::Limit => "the node's limit on classic uprobes was reached",
            Self::AgentStopped => "the agent was stopped",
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
    /// In a call that moves data and has not yet lasted long enough to count as waiting.
    Communicating,
    /// In a call that waits for other ranks.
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

/// One rank's calls of one MPI function, not counting calls that MPI makes to itself.
///
/// The figures are exact, lower bounds (`at_least`), or else estimates. While the rank runs, `bytes`
/// can become unknown, and an estimate can fall as well as rise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallTotals {
    /// The number of calls begun.
    pub count: u64,
    /// Seconds inside the calls, without frozen time.
    pub time_s: f64,
    /// Bytes sent: each call's count times its datatype's size. `None` for receives, and if any
    /// size was unknown.
    pub bytes: Option<u64>,
    /// Whether every call was counted and timed.
    pub exact: bool,
    /// Whether calls were missed and cannot be estimated, so `count` and `bytes` are only what was
    /// seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub at_least: bool,
    /// `[low, high]` of an estimate, which holds the true count 19 times in 20. Both are `count` if
    /// only the time is inexact. Estimates that the first release stored have no range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count_range: Option<[u64; 2]>,
    /// The same for `bytes`. If only `count_range` is present, `bytes` is a lower bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_range: Option<[u64; 2]>,
    /// On an estimate: the calls that probes saw one by one, which are certain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count_seen: Option<u64>,
    /// The same for `bytes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_seen: Option<u64>,
}

/// A histogram bucket, for values from `below / 2` up to but not including `below`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// A power of two. The bucket of 2³⁹ also holds all larger values.
    pub below: u64,
    /// The number of values in the bucket.
    pub count: u64,
}

/// Histograms of one kind of call, over the calls that were observed one by one. Empty buckets are
/// left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KindHistograms {
    /// The calls' durations in nanoseconds.
    pub duration_ns: Vec<Bucket>,
    /// The calls' sizes in bytes, where known.
    pub size_bytes: Vec<Bucket>,
}

/// One rank's totals, from the end of `MPI_Init` to the start of `MPI_Finalize`, the rank's death,
/// or now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankTotals {
    /// The rank in `MPI_COMM_WORLD`, as its launcher gave it; 0 without a launcher.
    pub rank: u32,
    /// The index of the rank's `MPI_COMM_WORLD` among the job's, from 0: a script can run `mpirun`
    /// many times.
    pub world: u32,
    /// The name of the rank's host.
    pub host: String,
    /// The rank's process id on that host.
    pub pid: u32,
    /// The name of the rank's program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// Whether another rank started this one, with `MPI_Comm_spawn`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spawned: bool,
    /// What the rank is doing now. Results that the first release stored lack it.
    #[serde(default)]
    pub phase: Phase,
    /// When the rank left `MPI_Init`, in Unix time. Read it through [`Self::start_unix_s`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<f64>,
    /// Present if an agent restarted while the rank ran: the seconds of `wall_s` that no agent saw,
    /// and for which the rest stands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap_s: Option<f64>,
    /// Wall time in seconds, frozen time included.
    pub wall_s: f64,
    /// Seconds in which any thread was inside MPI, without frozen time.
    pub mpi_s: f64,
    /// Unfrozen seconds that the sampler could place neither in MPI nor outside it. They can fall
    /// while the rank runs, when a sample is placed later.
    #[serde(default)]
    pub unknown_s: f64,
    /// Seconds in calls other than polls that no probe saw, and that have no estimate either.
    #[serde(default)]
    pub uncounted_s: f64,
    /// Seconds frozen for other jobs' slices or by suspension.
    pub frozen_s: f64,
    /// Seconds parked, which means frozen while waiting in MPI. They are part of `mpi_s`.
    pub parked_s: f64,
    /// Estimated seconds that probes, the sampler or the PMPI library took from the rank.
    pub overhead_s: f64,
    /// Whether `mpi_s` and every entry of `calls` are exact.
    pub exact: bool,
    /// Whether observation began late, so that earlier time and calls are missing.
    pub partial: bool,
    /// Why the sampler stood in for the rank's probes, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub without_probes: Option<WithoutProbes>,
    /// Whether the rank reached `MPI_Finalize` or `MPI_Abort`.
    pub finalized: bool,
    /// Seconds for which every rank of the job on this host has been in one MPI call or has
    /// only polled, or 0.
    #[serde(default)]
    pub stalled_s: f64,
    /// What an inspection found, if the job's ranks on this host are stalled, or were to the end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stuck: Option<Box<RankInspection>>,
    /// The rank's calls, by the function's C name, such as `MPI_Send`.
    pub calls: BTreeMap<String, CallTotals>,
    /// Histograms by kind of call, such as `send` or `collective`.
    pub histograms: BTreeMap<String, KindHistograms>,
    /// The CPU affinity of the rank's main thread after `MPI_Init`, in the kernel's CPU numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cpus: Vec<u32>,
    /// Seconds that the main thread waited on a run queue, if the kernel counts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runqueue_s: Option<f64>,
    /// The shares of the rank's core time. Results that the first release stored lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<CoreTime>,
    /// The most threads at once that computed or waited for work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
    /// `threads`, or the number of CPUs that they may use if that is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// Present if the rank has several `threads`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threading: Option<Threading>,
    /// The most memory that the rank has had resident.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_rss_bytes: Option<u64>,
    /// The memory limit of the rank's cgroup, which the job's ranks on a host share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_limit_bytes: Option<u64>,
    /// What the rank has read and written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<FileBytes>,
    /// The program's functions with the most time, the most first. Filled in when the rank ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<FunctionTime>,
    /// The rank's point-to-point messages. Filled in when the rank ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// The call sites with the most time in MPI, the most first. Filled in when the rank ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub call_sites: Vec<CallSite>,
    /// How the rank's time was divided, step by step. Filled in when the rank ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phases: Option<PhaseSeries>,
    /// The rank's individual calls, if they were traced. Never sent or stored, so only `run` and
    /// `corun` have them.
    #[serde(skip)]
    pub timeline: Option<Arc<Timeline>>,
}

impl RankTotals {
    /// The accuracy of this rank's times.
    pub fn accuracy(&self) -> Accuracy {
        let is_exact = self.exact && self.unknown_s <= 0.0;
        if self.partial { Accuracy::Incomplete } else { Accuracy::exact_if(is_exact) }
    }

    /// Seconds in which the rank was not frozen.
    pub fn running_s(&self) -> f64 {
        (self.wall_s - self.frozen_s).max(0.0)
    }

    /// Unfrozen seconds that are known to have been spent outside MPI.
    pub fn outside_mpi_s(&self) -> f64 {
        (self.running_s() - self.mpi_s - self.unknown_s).max(0.0)
    }

    /// When the rank left `MPI_Init`, in Unix time.
    pub fn start_unix_s(&self) -> Option<f64> {
        self.phases.as_ref().map(|phases| phases.start_unix_s).or(self.started_at)
    }

    /// How many cores the rank has.
    pub fn core_count(&self) -> u32 {
        self.cores.unwrap_or(1).max(1)
    }

    /// The rank's core-seconds. Without [`time`](Self::time), all outside MPI counts as computing.
    pub fn core_seconds(&self) -> CoreTime {
        match self.time {
            Some(shares) => shares.times(self.wall_s * f64::from(self.core_count())),
            None => CoreTime::from_iter([
                (TimePart::Compute, self.outside_mpi_s()),
                (TimePart::Mpi, self.mpi_s),
                (TimePart::Unknown, self.unknown_s),
                (TimePart::Stopped, self.frozen_s),
            ]),
        }
    }

    /// The accuracy of [`core_seconds`](Self::core_seconds) as shares.
    pub fn core_accuracy(&self) -> Accuracy {
        self.accuracy().of_ratio().max(Accuracy::exact_if(self.time.is_none()))
    }
}

/// A process that has an MPI library but could not be observed, or a launcher whose ranks run on
/// other hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unobserved {
    /// The process id.
    pub pid: u32,
    /// One of a few fixed words, such as `unreadable`, fit for a metric label.
    pub cause: String,
    /// The cause as a sentence for people, with details.
    pub reason: String,
}

impl Unobserved {
    /// The `cause` of a launcher whose ranks run on other hosts.
    pub const ELSEWHERE: &str = "elsewhere";
}

/// What its launcher says of one `MPI_COMM_WORLD`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorldName {
    /// The same on all the world's nodes. Not every launcher gives one.
    pub key: Option<String>,
    /// The number of ranks on all nodes.
    pub size: Option<u32>,
    /// The Slurm steps that its ranks ran in. Open MPI's `mpirun` takes two.
    pub steps: BTreeSet<String>,
}

/// A job's ranks on one node or, after [`merge`](Self::merge), on all its nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobTotals {
    /// The name of the ranks' program, once there is a rank.
    pub program: Option<String>,
    /// How the ranks were observed, once there is a rank.
    pub route: Option<Route>,
    /// The size of the largest world, if the launcher gave it. Ranks may be on other machines.
    pub world_size: Option<u32>,
    /// By the ranks' `world`. Results that the first release stored have none.
    #[serde(default)]
    pub world_names: Vec<WorldName>,
    /// The MPI library's name and version, if they are known.
    pub mpi_version: Option<String>,
    /// The cores that Slurm or Lockstep set aside for the whole job, if either did.
    pub allocated_cores: Option<u32>,
    /// The observed ranks, sorted by world and then by rank.
    pub ranks: Vec<RankTotals>,
    /// Processes that are missing from `ranks`, with the reason.
    pub unobserved: Vec<Unobserved>,
    /// CPU seconds that the agent spent on observing this job.
    pub agent_cpu_s: f64,
    /// Present if the job shared its cores with a scavenger job, or was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lending: Option<Lending>,
}

impl JobTotals {
    /// The ranks of each MPI world, the earliest world first.
    pub fn worlds(&self) -> impl DoubleEndedIterator<Item = &[RankTotals]> {
        self.ranks.chunk_by(|a, b| a.world == b.world)
    }

    /// The keys of the worlds that have one.
    pub fn world_keys(&self) -> impl Iterator<Item = &str> {
        self.world_names.iter().filter_map(|name| name.key.as_deref())
    }
}

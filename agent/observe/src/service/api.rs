//! The types that callers of an [`Observer`](crate::Observer) use.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use lockstep_model::{JobId, JobTotals};

use crate::RankClock;

/// The share of a rank's time that observing it may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    /// A fraction above 0 and at most 1.
    Share(f64),
    /// Count every call, whatever it costs.
    Off,
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self::Off);
        }
        match text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok()) {
            Some(percent) if percent > 0.0 && percent <= 100.0 => Ok(Self::Share(percent / 100.0)),
            _ => {
                Err("expected a percentage above 0 and up to 100, such as 1% or 0.5%, or off"
                    .into())
            }
        }
    }
}

/// Which processes to observe.
#[derive(Clone, Debug)]
pub enum Scope {
    /// Only the jobs given to [`Observer::prepare`](crate::Observer::prepare).
    Launched,
    /// Every rank that no other observer owns.
    Node {
        /// Where the socket for the PMPI library is made.
        state_dir: PathBuf,
        /// If set, only processes that may run on no other CPUs.
        cpus: Option<Vec<usize>>,
        /// If set, only descendants of this process.
        under: Option<u32>,
        /// Launched jobs that run already, each with the ancestor of all its processes.
        inherited: Vec<(JobId, u32)>,
    },
}

/// Which route to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteChoice {
    /// eBPF if it works, else the PMPI library.
    Auto,
    /// eBPF or an error.
    Ebpf,
    /// The PMPI library.
    Pmpi,
}

/// How to observe.
#[derive(Clone, Debug)]
pub struct ObserverConfig {
    /// Which processes.
    pub scope: Scope,
    /// By which route.
    pub route: RouteChoice,
    /// At what cost.
    pub budget: Budget,
    /// The machine's name in reports.
    pub host: String,
    /// Whether to keep a timeline of each rank's calls.
    pub traces: bool,
}

/// Why observing could not start. The text says how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ObserverError(pub(crate) String);

/// A change in a process of a launched job. Steps can be skipped, but `Gone` always comes last.
#[derive(Clone, Debug)]
pub struct StageChange {
    /// The job.
    pub job: JobId,
    /// The process.
    pub pid: u32,
    /// Its new stage.
    pub stage: RankStage,
}

/// How far a process has come.
#[derive(Clone, Debug)]
pub enum RankStage {
    /// It has an MPI library, and may never call it.
    Candidate,
    /// It is in `MPI_Init`.
    Initializing,
    /// It is a rank. Whoever freezes it must stop this clock.
    Running(RankClock),
    /// It is in or past `MPI_Finalize`.
    Finished,
    /// It has exited, or is no longer observed.
    Gone,
}

/// A job in a [`ObserverSnapshot`].
#[derive(Clone, Debug)]
pub struct JobView {
    /// Names the job for as long as the observer runs, and no other job after it.
    pub id: String,
    /// Set if the observer's owner launched the job, or [tracks](crate::Observer::track) it.
    pub launched: Option<JobId>,
    /// The user that owns its processes.
    pub uid: u32,
    /// Whether all its processes are gone. With [`Scope::Node`], each job is in exactly one
    /// snapshot with this set.
    pub ended: bool,
    /// Its figures so far.
    pub totals: JobTotals,
}

/// Everything observed, at one moment.
#[derive(Clone, Debug, Default)]
pub struct ObserverSnapshot {
    /// Jobs with a rank or an unobserved process.
    pub jobs: Vec<JobView>,
    /// Events lost since the start, with an entry for every possible cause.
    pub losses: BTreeMap<&'static str, u64>,
    /// Open BPF links and perf events that hold probes.
    pub links: usize,
}

/// One thing that observing needs, as found by trying it.
#[derive(Clone, Debug)]
pub struct HostCheck {
    /// A short fixed name, such as `bpf` or `links`.
    pub name: &'static str,
    /// Whether it works.
    pub works: bool,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

/// What [`diagnose`](crate::diagnose) found.
#[derive(Clone, Debug)]
pub struct HostDiagnosis {
    /// The best way to observe here: `multi-uprobe`, `classic-uprobe` or `pmpi`.
    pub route: Option<&'static str>,
    /// Named `bpf`, `links`, `discovery`, `sampler`, `priority`, `pmpi` and, for each library, `mpi`.
    pub findings: Vec<HostCheck>,
}

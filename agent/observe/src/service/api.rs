//! The types that callers of an [`Observer`](crate::Observer) use.

use std::collections::BTreeMap;

use lockstep_model::JobId;

use crate::account::JobView;
use crate::budget::Budget;
use crate::counters::RankClock;
use crate::discover::Scope;

/// Which source counts the calls: the value of `--probe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteChoice {
    /// eBPF if it works, else the PMPI library.
    Auto,
    /// eBPF, or fail to start.
    Ebpf,
    /// The PMPI library.
    Pmpi,
    /// The sampler alone, which counts no calls.
    Sample,
}

/// The settings of an [`Observer`](crate::Observer).
#[derive(Clone, Debug)]
pub struct ObserverConfig {
    /// Which processes to observe.
    pub scope: Scope,
    /// Whether to use eBPF or the PMPI library.
    pub route: RouteChoice,
    /// The share of a rank's time that observing may take.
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

/// A process of a launched or tracked job has reached a new stage. Stages can be skipped, but
/// [`RankStage::Gone`] always comes last.
#[derive(Clone, Debug)]
pub struct StageChange {
    /// The job that the process belongs to.
    pub job: JobId,
    /// The process's id.
    pub pid: u32,
    /// The stage that it has reached.
    pub stage: RankStage,
}

/// Where a process is in the life cycle of an MPI rank.
#[derive(Clone, Debug)]
pub enum RankStage {
    /// The process has loaded an MPI library, and may never call it.
    Candidate,
    /// The process is in `MPI_Init`.
    Initializing,
    /// `MPI_Init` has returned. Whoever freezes the rank must stop this clock.
    Running(RankClock),
    /// The rank is in or past `MPI_Finalize`.
    Finished,
    /// The process has exited, or is no longer observed.
    Gone,
}

/// Everything that is being observed, at one moment.
#[derive(Clone, Debug, Default)]
pub struct ObserverSnapshot {
    /// The jobs that have a rank or an unobserved process.
    pub jobs: Vec<JobView>,
    /// How many events have been lost since the start, with an entry for every possible cause.
    pub losses: BTreeMap<&'static str, u64>,
    /// How many BPF links and perf events hold probes now.
    pub links: usize,
}

//! Readings of a whole rank.

use lockstep_abi::Function;
use lockstep_model::Phase;

use super::calls::{CallHistograms, CallReading};
use super::samples::{SampleReading, StackPlace};
use super::usage::{RankResources, UsageReading};

/// A reading of a [`RankClock`](crate::RankClock).
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ClockReading {
    /// Nanoseconds on the rank's clock, which pauses during a freeze and stops at `MPI_Finalize`.
    pub now: u64,
    pub frozen_ns: u64,
    pub parked_ns: u64,
    pub is_frozen: bool,
    /// Present while a [`RankMonitor`](crate::RankMonitor) is open, so that the rank can be parked.
    pub parking: Option<ParkingBudget>,
    /// Whether the rank has been frozen or thawed without its clock, so that its times are inexact.
    pub disturbed: bool,
}

/// The periodic reading of a rank that has left `MPI_Init`.
#[derive(Debug, Default)]
pub(crate) struct RankReading {
    /// When `MPI_Init` returned, on the rank's clock.
    pub started_at: u64,
    pub clock: ClockReading,
    pub threads: Vec<ThreadReading>,
    /// The time so far in which at least one thread was in a counted call.
    pub any_inside_ns: u64,
    /// The places that have been found for earlier [pending](StackPlace::Pending) samples.
    pub placed: Vec<(u32, StackPlace)>,
    /// The time that taking samples has cost the rank since the previous reading.
    pub sampling_ns: u64,
    pub usage: UsageReading,
}

/// One thread's part of a [`RankReading`].
#[derive(Debug, Default)]
pub(crate) struct ThreadReading {
    /// The index of the thread's block, or a number that no block has. A later thread can reuse it.
    pub index: u32,
    /// Running totals, for each function that the thread has called.
    pub calls: Vec<(Function, CallReading)>,
    pub samples: SampleReading,
}

/// What counting its calls has cost a rank.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RecordingCost {
    /// The probes add up the cost of every hit.
    TotalNs(f64),
    /// The PMPI library measures the cost of one call at start-up.
    PerCallPs(u64),
}

/// The facts about a rank that are read only when its totals are asked for.
#[derive(Debug)]
pub(crate) struct RankStatus {
    pub pid: u32,
    pub phase: Phase,
    /// Whether the process has exited, or will not be read again.
    pub is_gone: bool,
    pub finalized: bool,
    /// Whether the first call that was seen came with no `MPI_Init` before it.
    pub missed_init: bool,
    /// Whether some calls went unrecorded because their thread had no block.
    pub has_unrecorded_calls: bool,
    pub cost: RecordingCost,
    /// Summed over the threads that have not ended.
    pub histograms: CallHistograms,
    /// The main thread's CPU affinity.
    pub cpus: Vec<u32>,
    /// The main thread's time in the run queue, if the kernel counts it.
    pub queued_ns: Option<u64>,
    pub resources: RankResources,
}

/// What a rank's probes may cost while it can be parked, if that is more than their usual budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParkingBudget {
    /// The share of the rank's time.
    pub share: f64,
    /// Whether probes on polls are free, as they are in a loop that only waits. A loop that also
    /// works is slowed, so this is for a caller that measures the job's speed without a monitor too.
    pub spares_polls: bool,
}

impl ParkingBudget {
    /// For jobs that share cores as equals, where parking saves far more than this.
    pub const SHARING: Self = Self { share: 0.05, spares_polls: true };
}

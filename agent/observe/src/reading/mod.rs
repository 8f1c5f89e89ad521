//! Readings: plain copies of what a source has measured. They hold no shared memory and no
//! descriptor, so the budget and the account can be tested with made-up ones.

mod calls;
mod rank;
mod samples;
mod trace;
mod usage;
mod window;

pub(crate) use self::calls::{CallHistograms, CallReading, CurrentCall, ThreadTables};
pub use self::rank::ParkingBudget;
pub(crate) use self::rank::{ClockReading, RankReading, RankStatus, RecordingCost, ThreadReading};
pub(crate) use self::samples::{
    PlaceWeights, SampleReading, SamplerReading, StackPlace, place_pending,
};
pub(crate) use self::trace::{Pause, TraceEnd, TraceReading, TracedCall};
pub(crate) use self::usage::{
    Activity, CallChain, KernelWork, ProgramFunction, RankResources, ThreadUsage, UsageReading,
};
pub(crate) use self::window::{ProbeReading, Spending};

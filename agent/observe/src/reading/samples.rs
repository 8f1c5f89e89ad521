//! What the sampler has found on one thread's stack.

use std::collections::BTreeMap;

use lockstep_abi::{CallSiteKey, Function};

/// Where a sample found a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StackPlace {
    /// In the program's own code.
    Program,
    /// In this MPI call, the outermost on the stack.
    Call(Function),
    /// In MPI, but the copy of the stack ended before the frame that names the call.
    Library,
}

/// How an interval was divided between places. Only the ratios of the weights matter.
pub(crate) type PlaceWeights = BTreeMap<StackPlace, f64>;

/// One thread's samples since the previous reading.
#[derive(Debug, Default)]
pub(crate) struct SampleReading {
    pub profile: PlaceWeights,
    /// Nanoseconds in MPI calls, by call site.
    pub callers: Vec<(CallSiteKey, u64)>,
    /// Time in the run queue: the thread could run and had no CPU.
    pub queued_ns: u64,
    /// The time that taking these samples cost the thread.
    pub cost_ns: u64,
}

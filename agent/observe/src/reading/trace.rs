//! Single calls, freezes and parks, for timelines. Times are on the observer's `CLOCK_MONOTONIC`.

use std::ops::Range;

use lockstep_abi::Function;

/// A call that has ended.
#[derive(Debug)]
pub(crate) struct TracedCall {
    pub function: Function,
    pub time: Range<u64>,
    /// How many calls just before this one were overwritten in the ring before they were read.
    pub lost_before: u64,
}

/// A freeze or a park.
#[derive(Debug)]
pub(crate) struct Pause {
    pub is_park: bool,
    pub time: Range<u64>,
}

/// What a rank has done since the previous reading.
#[derive(Debug)]
pub(crate) struct TraceReading {
    /// When `MPI_Init` returned.
    pub started_at: u64,
    pub now: u64,
    /// By thread index. `None` for a thread that has no ring, and so cannot be traced.
    pub threads: Vec<(u32, Option<Vec<TracedCall>>)>,
    /// The pauses that have ended.
    pub pauses: Vec<Pause>,
}

/// What was still in progress when a rank ended.
#[derive(Debug)]
pub(crate) struct TraceEnd {
    /// The thread's index, the function, and when the call began.
    pub calls: Vec<(u32, Function, u64)>,
    pub pauses: Vec<Pause>,
}

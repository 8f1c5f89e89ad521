//! What only the probes measure: their own cost, and the gaps between calls.

use std::collections::BTreeMap;

use lockstep_abi::{Addressee, Function};

/// The cost of each function's probe hits so far, in nanoseconds.
pub(crate) type Spending = BTreeMap<Function, u64>;

/// The running totals in one thread's BPF slot. Each pair is a count and a sum.
#[derive(Debug, Default)]
pub(crate) struct ProbeReading {
    /// Calls and their bytes.
    pub calls: BTreeMap<Function, [u64; 2]>,
    /// Messages and their bytes.
    pub messages: BTreeMap<Addressee, [u64; 2]>,
    /// A histogram of the times from one call's end to the next call's start, shortest first.
    pub gaps: Vec<[u64; 2]>,
    /// The part of those gaps that the probes themselves took, by their calibrated cost.
    pub gap_cost_ns: u64,
    /// When the thread began its first call in the current window, or 0.
    pub resumed_at: u64,
}

/// One thread at the start or the end of a window: a period in which no probe is shed.
#[derive(Debug, Default)]
pub(crate) struct WindowReading {
    pub probes: ProbeReading,
    /// The thread's time in the run queue so far, or 0 if it is not being sampled.
    pub queued_ns: u64,
}

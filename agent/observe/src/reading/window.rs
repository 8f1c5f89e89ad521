//! What only the probes measure: their own cost, and the calls and gaps within windows.

use std::collections::BTreeMap;

use lockstep_abi::{Addressee, Function};

/// The cost of each function's probe hits so far, in nanoseconds.
pub(crate) type Spending = BTreeMap<Function, u64>;

/// The running totals in one thread's BPF slot.
#[derive(Debug, Default)]
pub(crate) struct ProbeReading {
    /// All the calls that were seen, and their bytes.
    pub calls: BTreeMap<Function, [u64; 2]>,
    /// The calls that began within windows.
    pub window_calls: BTreeMap<Function, u64>,
    /// Messages and their bytes.
    pub messages: BTreeMap<Addressee, [u64; 2]>,
    /// The time within windows from one call's end to the next call's start.
    pub gap_ns: u64,
    /// The part of those gaps that the probes themselves took.
    pub gap_cost_ns: u64,
    /// When a call was last seen to end, or 0.
    pub left_at: u64,
    /// When the call that is being timed began, if one is.
    pub entered_at: Option<u64>,
}

impl ProbeReading {
    /// When a call was last seen to begin or end.
    pub fn last_hit(&self) -> u64 {
        self.entered_at.unwrap_or(0).max(self.left_at)
    }
}

//! What the probes or the PMPI library have counted of one thread's calls.

use std::collections::BTreeMap;

use lockstep_abi::{BUCKETS, CallKind, CallSiteKey, Ranked};

/// One thread's calls of one function so far: a copy of a [`Tally`](lockstep_abi::Tally).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CallReading {
    pub calls: u64,
    /// Includes the call in progress.
    pub time_ns: u64,
    pub bytes: u64,
    /// Calls whose size is known.
    pub sized: u64,
    /// Calls whose end was not seen.
    pub untimed: u64,
    pub in_progress: bool,
}

/// The call that a thread has entered and has not been seen to leave.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CurrentCall {
    pub site: CallSiteKey,
    /// When the call began, on the rank's clock.
    pub since: u64,
}

/// A thread's tables of call sites and messages. They are large, so they are copied only when the
/// thread or its rank ends.
#[derive(Debug, Default)]
pub(crate) struct ThreadTables {
    /// Calls and nanoseconds by [`CallSiteKey`], for the calls that have ended.
    pub sites: Vec<Ranked>,
    pub current_call: Option<CurrentCall>,
    /// Messages and bytes by [`Addressee`](lockstep_abi::Addressee).
    pub messages: Vec<Ranked>,
    /// The messages and bytes that were evicted from `messages` when the table was full.
    pub spilled_messages: (u64, u64),
    pub unsized_messages: u64,
}

/// For each kind of call, a histogram of durations and then a histogram of sizes.
#[derive(Clone, Debug, Default)]
pub(crate) struct CallHistograms(pub BTreeMap<CallKind, [[u64; BUCKETS]; 2]>);

impl CallHistograms {
    pub fn add(&mut self, kind: CallKind, pair: &[[u64; BUCKETS]; 2]) {
        let sums = self.0.entry(kind).or_insert([[0; BUCKETS]; 2]);
        for (sum, count) in sums.as_flattened_mut().iter_mut().zip(pair.as_flattened()) {
            *sum = sum.saturating_add(*count);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (&kind, pair) in &other.0 {
            self.add(kind, pair);
        }
    }
}

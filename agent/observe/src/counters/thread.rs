//! Copies one thread's block into readings.

use lockstep_abi::{CallKind, CallSiteKey, Function, FunctionSet, SpanRing, ThreadBlock, Word};

use crate::reading::{CallHistograms, CallReading, CurrentCall, ThreadTables};

/// The shared memory of one thread that has called MPI.
pub(crate) struct ThreadCounters<'a> {
    /// The index of the thread's block. A later thread can reuse it.
    pub index: u32,
    /// The probes know the thread's id; the PMPI library does not report it.
    pub tid: Option<u32>,
    pub block: &'a ThreadBlock,
    /// The ring of the thread's latest calls, if it was given one.
    pub spans: Option<&'a SpanRing>,
}

impl ThreadCounters<'_> {
    /// The totals at `now`, on the rank's clock, of those `functions` that the thread has called.
    pub fn calls(&self, functions: FunctionSet, now: u64) -> Vec<(Function, CallReading)> {
        let read = |function: Function| {
            let tally = &self.block.tallies[function.index()];
            // The count is written first and read first, so sizes lag it by one call at most.
            let calls = Some(tally.calls.get()).filter(|&calls| calls > 0)?;
            let reading = CallReading {
                calls,
                in_progress: tally.time.is_running(),
                time_ns: tally.time.read(now),
                sized: tally.sized.get(),
                bytes: tally.bytes.get(),
                untimed: tally.untimed.get(),
            };
            Some((function, reading))
        };
        functions.iter().filter_map(read).collect()
    }

    pub fn current_call(&self) -> Option<CurrentCall> {
        let since = Some(self.block.since.get()).filter(|&since| since != 0)?;
        let function = Function::from_index(self.block.function.get() as usize)?;
        let site = CallSiteKey { function, address: self.block.return_address.get() };
        Some(CurrentCall { site, since })
    }

    pub fn tables(&self) -> ThreadTables {
        ThreadTables {
            sites: self.block.sites.rows().collect(),
            current_call: self.current_call(),
            messages: self.block.messages.rows().collect(),
            spilled_messages: self.block.messages.spilled(),
            unsized_messages: self.block.unsized_messages.get(),
        }
    }

    pub fn add_histograms_to(&self, sums: &mut CallHistograms) {
        for kind in CallKind::COUNTED {
            let pair = [&self.block.durations[kind as usize], &self.block.sizes[kind as usize]];
            sums.add(kind, &pair.map(|histogram| histogram.0.each_ref().map(Word::get)));
        }
    }
}

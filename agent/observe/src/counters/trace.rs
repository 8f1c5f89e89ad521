//! Reads single calls from the threads' rings, and pauses from the rank's clock, for a timeline.

use std::collections::BTreeMap;

use lockstep_abi::SpanRing;
use lockstep_sys::clock::monotonic_ns;

use super::clock::RankClock;
use crate::reading::{Pause, TraceEnd, TraceReading, TracedCall};

pub(crate) struct TraceReader {
    clock: RankClock,
    /// How many calls have been consumed from each thread's ring, by thread index.
    consumed: BTreeMap<u32, u64>,
}

impl TraceReader {
    /// Tells the source and the clock to record every call and pause from now on.
    pub fn start(clock: &RankClock) -> Self {
        clock.record_pauses();
        clock.counters().block().is_traced.set(1);
        Self { clock: clock.clone(), consumed: BTreeMap::new() }
    }

    /// Everything since the last reading. `now` is on the source's clock.
    pub fn read(&mut self, now: u64) -> TraceReading {
        let offset = self.offset();
        let mut threads = Vec::new();
        self.clock.counters().each_thread(|thread| {
            let consumed = self.consumed.entry(thread.index).or_default();
            threads.push((thread.index, thread.spans.map(|ring| drain(ring, consumed, offset))));
        });
        TraceReading {
            started_at: self.clock.counters().block().started_at.get().wrapping_add(offset),
            now: now.wrapping_add(offset),
            threads,
            pauses: self.pauses(false, offset),
        }
    }

    /// Call after the last reading of a thread, before its index goes to another thread.
    pub fn forget(&mut self, index: u32) {
        self.consumed.remove(&index);
    }

    pub fn finish(self) -> TraceEnd {
        let offset = self.offset();
        let mut calls = Vec::new();
        self.clock.counters().each_thread(|thread| {
            if let Some(call) = thread.current_call() {
                let began = thread.block.began().wrapping_add(offset);
                calls.push((thread.index, call.site.function, began));
            }
        });
        TraceEnd { calls, pauses: self.pauses(true, offset) }
    }

    /// What to add to a time on the source's clock to get `CLOCK_MONOTONIC`. The two can drift
    /// apart, so it is measured for every reading, by the quickest of three tries.
    fn offset(&self) -> u64 {
        let measure = |_| {
            let (before, source_time) = (monotonic_ns(), self.clock.counters().time());
            (monotonic_ns() - before, before.wrapping_sub(source_time))
        };
        (0..3).map(measure).min().map_or(0, |(_, offset)| offset)
    }

    fn pauses(&self, with_open: bool, offset: u64) -> Vec<Pause> {
        let mut pauses = self.clock.take_pauses(with_open);
        for Pause { time, .. } in &mut pauses {
            *time = time.start.wrapping_add(offset)..time.end.wrapping_add(offset);
        }
        pauses
    }
}

/// The calls in the ring after the first `consumed`, which is advanced past them.
fn drain(ring: &SpanRing, consumed: &mut u64, offset: u64) -> Vec<TracedCall> {
    let written = ring.written();
    let first = (*consumed).max(written.saturating_sub(SpanRing::CAPACITY as u64));
    let mut calls = Vec::new();
    for nth in first..written {
        let Some(span) = ring.get(nth) else { continue };
        let start = span.start.wrapping_add(offset);
        calls.push(TracedCall {
            function: span.function,
            time: start..start.saturating_add(span.length),
            lost_before: nth - *consumed,
        });
        *consumed = nth + 1;
    }
    calls
}

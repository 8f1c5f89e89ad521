//! Gathers a rank's timeline from its threads' rings and its clock, and marks what it lacks.

use std::collections::BTreeMap;

use lockstep_abi::{Function, FunctionSet, SpanRing};
use lockstep_model::{Timeline, Track};
use lockstep_sys::clock::monotonic_ns;

use super::call_sites::SiteSums;
use crate::account::rank::Thread;
use crate::counters::clock::RankClock;

const TOO_FAST: &str = "Calls lost: they came faster than they were read";
const UNTRACED: &str = "Calls lost: too many threads";
const UNENDED: &str = "Calls lost: their ends were not seen";
/// Threads beyond these share the mark [`UNTRACED`].
const MAX_LANES: usize = 256;

/// How far one thread's ring has been read.
#[derive(Default)]
struct Cursor {
    lane: u16,
    taken: u64,
    /// When the last call that was taken ended.
    until: u64,
}

pub(crate) struct Tracer {
    timeline: Timeline,
    /// When the rank's calls began to be traced.
    began: u64,
    /// By thread index.
    cursors: BTreeMap<u32, Cursor>,
    lanes: usize,
    names: BTreeMap<Function, u16>,
    untimed: u64,
}

impl Tracer {
    pub fn start(clock: &RankClock, world_size: Option<u32>) -> Self {
        clock.keep_pauses();
        clock.source().block().is_traced.set(1);
        Self {
            timeline: Timeline::for_one_of(world_size.unwrap_or(1) as usize),
            began: monotonic_ns(),
            cursors: BTreeMap::new(),
            lanes: 0,
            names: BTreeMap::new(),
            untimed: 0,
        }
    }

    /// Takes what has happened up to `now`, on the source's clock. Since the last time, `unprobed`
    /// functions had no probes, and `untimed` has become the number of calls whose ends were missed.
    pub fn gather(&mut self, clock: &RankClock, now: u64, unprobed: FunctionSet, untimed: u64) {
        let source = clock.source();
        let ours = Self::conversion(clock);
        if self.timeline.end_ns == 0 {
            let started_at = source.block().started_at.get();
            (self.timeline.start_ns, self.timeline.end_ns) = (ours(started_at), ours(started_at));
            if self.began > ours(started_at) {
                self.mark(Timeline::LATE, ours(started_at), self.began);
            }
        }
        let (from, to) = (self.timeline.end_ns, ours(now).max(self.timeline.end_ns));
        self.timeline.end_ns = to;
        if !unprobed.is_empty() {
            self.mark(&without_probes(unprobed), from, to);
        }
        if std::mem::replace(&mut self.untimed, untimed) < untimed {
            self.mark(UNENDED, from, to);
        }
        source.each_thread(|thread| {
            if self.take_calls(&thread, &ours, from).is_none() {
                self.mark(UNTRACED, from, to);
            }
        });
        self.take_pauses(clock, false);
    }

    /// From the source's clock to ours. It is measured each time, since the two can drift apart.
    fn conversion(clock: &RankClock) -> impl Fn(u64) -> u64 + use<> {
        let reading = |_| {
            let (before, theirs, after) = (monotonic_ns(), clock.source().time(), monotonic_ns());
            (after - before, before.wrapping_sub(theirs))
        };
        let (_, offset) = (0..3).map(reading).min().unwrap_or_default();
        move |time| time.wrapping_add(offset)
    }

    fn mark(&mut self, reason: &str, from: u64, to: u64) {
        let name = self.timeline.name(reason);
        self.timeline.push(Track::Gaps, name, from..to);
    }

    fn take_calls(&mut self, thread: &Thread, ours: impl Fn(u64) -> u64, from: u64) -> Option<()> {
        let ring = thread.spans?;
        let mut cursor = self.cursors.remove(&thread.index).or_else(|| {
            let lane = (self.lanes < MAX_LANES).then_some(self.lanes as u16)?;
            self.lanes += 1;
            Some(Cursor { lane, taken: 0, until: from })
        })?;
        let written = ring.written();
        let first = cursor.taken.max(written.saturating_sub(SpanRing::CAPACITY as u64));
        for (nth, span) in (first..written).filter_map(|nth| Some((nth, ring.get(nth)?))) {
            let start = ours(span.start);
            if nth != cursor.taken {
                let name = self.timeline.name(TOO_FAST);
                self.timeline.push_loss(cursor.lane, name, cursor.until..start, nth - cursor.taken);
                // Folding can hide that span among the calls, but not this one.
                self.timeline.push(Track::Gaps, name, cursor.until..start);
            }
            (cursor.taken, cursor.until) = (nth + 1, start.saturating_add(span.length));
            self.push_call(cursor.lane, span.function, start, cursor.until);
        }
        self.cursors.insert(thread.index, cursor);
        Some(())
    }

    fn push_call(&mut self, lane: u16, function: Function, start: u64, end: u64) {
        let name = *self
            .names
            .entry(function)
            .or_insert_with(|| self.timeline.name(&function.to_string()));
        self.timeline.push(Track::Calls(lane), name, start..end);
    }

    fn take_pauses(&mut self, clock: &RankClock, is_last: bool) {
        let ours = Self::conversion(clock);
        for pause in clock.take_pauses(is_last) {
            let (track, name) =
                if pause.is_park { (Track::Parks, "Parked") } else { (Track::Freezes, "Frozen") };
            let name = self.timeline.name(name);
            let end = ours(pause.end).min(if is_last { self.timeline.end_ns } else { u64::MAX });
            self.timeline.push(track, name, ours(pause.start)..end);
        }
    }

    /// Call after the last gathering of a thread, before its slot goes to another.
    pub fn forget(&mut self, index: u32) {
        self.cursors.remove(&index);
    }

    /// Ends the calls and pauses that are in progress. `sampled` functions may have ended unseen.
    pub fn finish(mut self, clock: &RankClock, sampled: FunctionSet) -> Timeline {
        let (ours, end) = (Self::conversion(clock), self.timeline.end_ns);
        clock.source().each_thread(|thread| {
            let call = SiteSums::current(thread.block).filter(|it| !sampled.contains(it.function));
            if let (Some(call), Some(cursor)) = (call, self.cursors.get(&thread.index)) {
                self.push_call(cursor.lane, call.function, ours(thread.block.began()), end);
            }
        });
        self.take_pauses(clock, true);
        self.timeline
    }
}

fn without_probes(functions: FunctionSet) -> String {
    const NAMED: usize = 6;
    let names: Vec<_> = functions.iter().take(NAMED).map(|it| it.to_string()).collect();
    match functions.iter().count() - names.len() {
        0 => format!("No probes on {}", names.join(", ")),
        more => format!("No probes on {} and {more} more", names.join(", ")),
    }
}

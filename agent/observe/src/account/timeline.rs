//! Builds a rank's timeline from trace readings, and marks the periods in which calls are missing.

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_abi::{Function, FunctionSet};
use lockstep_model::{Timeline, Track};

use super::thread::Coverage;
use crate::reading::{Pause, TraceEnd, TraceReading, TracedCall};

const TOO_FAST: &str = "Calls lost: they came faster than they were read";
const UNTRACED: &str = "Calls lost: too many threads";
const UNENDED: &str = "Calls lost: their ends were not seen";
/// Threads beyond this many get no lane, and are marked as [`UNTRACED`].
const MAX_LANES: usize = 256;

/// One thread's row in the timeline.
#[derive(Clone, Copy)]
struct ThreadLane {
    number: u16,
    /// When the lane's latest call ended.
    until: u64,
}

pub(crate) struct TimelineBuilder {
    timeline: Timeline,
    /// When tracing began. Calls before it are missing.
    began: u64,
    /// The lanes of the live threads, by thread index.
    lanes: BTreeMap<u32, ThreadLane>,
    lanes_used: usize,
    /// Each function's index in the timeline's table of names.
    names: BTreeMap<Function, u16>,
    /// The number of calls whose ends were not seen, at the previous reading.
    untimed: u64,
}

impl TimelineBuilder {
    pub fn new(began: u64, world_size: Option<u32>) -> Self {
        Self {
            timeline: Timeline::for_one_of(world_size.unwrap_or(1) as usize),
            began,
            lanes: BTreeMap::new(),
            lanes_used: 0,
            names: BTreeMap::new(),
            untimed: 0,
        }
    }

    /// Adds a reading. `coverage` has applied since the previous reading, and `untimed` is the
    /// number of calls so far whose ends were not seen.
    pub fn add(&mut self, reading: TraceReading, coverage: Coverage, untimed: u64) {
        if self.timeline.end_ns == 0 {
            self.timeline.start_ns = reading.started_at;
            self.timeline.end_ns = reading.started_at;
            if self.began > reading.started_at {
                self.mark(Timeline::LATE, reading.started_at..self.began);
            }
        }
        let (from, to) = (self.timeline.end_ns, reading.now.max(self.timeline.end_ns));
        self.timeline.end_ns = to;
        let unprobed = coverage.shed | coverage.unprobed;
        if !unprobed.is_empty() {
            self.mark(&without_probes(unprobed), from..to);
        }
        if std::mem::replace(&mut self.untimed, untimed) < untimed {
            self.mark(UNENDED, from..to);
        }
        for (index, calls) in reading.threads {
            match calls.and_then(|calls| Some((calls, self.lane(index, from)?))) {
                Some((calls, lane)) => self.push_calls(index, lane, calls),
                None => self.mark(UNTRACED, from..to),
            }
        }
        self.push_pauses(reading.pauses, u64::MAX);
    }

    /// Call after the last reading of a thread, before its index goes to another thread.
    pub fn forget(&mut self, index: u32) {
        self.lanes.remove(&index);
    }

    /// Closes the calls and pauses in progress. A call of a `sampled` function is left out, since
    /// it may have ended unseen.
    pub fn finish(mut self, end: TraceEnd, sampled: FunctionSet) -> Timeline {
        let end_ns = self.timeline.end_ns;
        for (index, function, began) in end.calls {
            if let Some(lane) = self.lanes.get(&index).filter(|_| !sampled.contains(function)) {
                self.push_call(lane.number, function, began..end_ns);
            }
        }
        self.push_pauses(end.pauses, end_ns);
        self.timeline
    }

    /// A thread's lane, or else a new one that starts at `from`, if any is left.
    fn lane(&mut self, index: u32, from: u64) -> Option<ThreadLane> {
        if let Some(&lane) = self.lanes.get(&index) {
            return Some(lane);
        }
        let number = (self.lanes_used < MAX_LANES).then_some(self.lanes_used as u16)?;
        self.lanes_used += 1;
        Some(ThreadLane { number, until: from })
    }

    fn mark(&mut self, reason: &str, time: Range<u64>) {
        let name = self.timeline.name(reason);
        self.timeline.push(Track::Gaps, name, time);
    }

    fn push_calls(&mut self, index: u32, mut lane: ThreadLane, calls: Vec<TracedCall>) {
        for TracedCall { function, time, lost_before } in calls {
            if lost_before > 0 {
                let name = self.timeline.name(TOO_FAST);
                self.timeline.push_loss(lane.number, name, lane.until..time.start, lost_before);
                // A full timeline merges short spans, which can hide the loss in the thread's lane.
                // On the track of gaps it stays visible.
                self.timeline.push(Track::Gaps, name, lane.until..time.start);
            }
            lane.until = time.end;
            self.push_call(lane.number, function, time);
        }
        self.lanes.insert(index, lane);
    }

    fn push_call(&mut self, lane: u16, function: Function, time: Range<u64>) {
        let name = *self
            .names
            .entry(function)
            .or_insert_with(|| self.timeline.name(&function.to_string()));
        self.timeline.push(Track::Calls(lane), name, time);
    }

    fn push_pauses(&mut self, pauses: Vec<Pause>, cut_at: u64) {
        for Pause { is_park, time } in pauses {
            let (track, name) =
                if is_park { (Track::Parks, "Parked") } else { (Track::Freezes, "Frozen") };
            let name = self.timeline.name(name);
            self.timeline.push(track, name, time.start..time.end.min(cut_at));
        }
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

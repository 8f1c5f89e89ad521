//! One rank's calls, freezes and parks as individual spans of time, for a Perfetto trace.
//!
//! A timeline has a maximum size. When it is full, adjacent short spans are folded into one, so the
//! whole run stays covered and long calls stay as they were.

use std::collections::BTreeMap;
use std::ops::Range;

/// A row of a timeline. A track's spans are in time order and never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// The MPI calls of one thread. Threads are numbered in the order of their first MPI call.
    Calls(u16),
    /// Periods frozen for other jobs' slices or by suspension.
    Freezes,
    /// Periods parked, which means frozen while waiting in MPI.
    Parks,
    /// Periods in which some calls were not recorded. The span's name says which calls and why.
    Gaps,
}

/// One event, or several that were folded together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The start, in nanoseconds on the host's monotonic clock.
    pub start_ns: u64,
    /// The end, on the same clock.
    pub end_ns: u64,
    /// The nanoseconds within the span that its events took, as far as they were timed.
    pub busy_ns: u64,
    /// The number of events in the span.
    pub events: u32,
    /// An index into [`Timeline::names`], or `None` if the span's events have different names.
    pub name: Option<u16>,
}

/// The spans of one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Timeline {
    /// When the rank started, on the clock of its spans.
    pub start_ns: u64,
    /// When the rank ended, on the same clock.
    pub end_ns: u64,
    /// The names that spans refer to by index.
    pub names: Vec<String>,
    /// The spans of each track that has any.
    pub tracks: BTreeMap<Track, Vec<Span>>,
    /// Adjacent spans that together last no longer than this have been folded into one.
    pub resolution_ns: u64,
    spans: usize,
    limit: usize,
}

impl Timeline {
    /// The most spans of all of a job's ranks together, unless that would leave a rank fewer than
    /// [`MIN_RANK_SPANS`](Self::MIN_RANK_SPANS).
    pub const MAX_JOB_SPANS: usize = 400_000;
    /// The number of spans that a rank may keep however large its job is.
    pub const MIN_RANK_SPANS: usize = 512;
    /// The name of the span that covers the time before a rank was observed.
    pub const LATE: &str = "Not yet observed";
    const MAX_NAMES: usize = 1024;

    /// An empty timeline for one rank of a job with `ranks` ranks.
    pub fn for_one_of(ranks: usize) -> Self {
        let mut timeline = Self::default();
        timeline.share_with(ranks);
        timeline
    }

    /// Limits the timeline to one rank's share of the spans of a job with `ranks` ranks, folding
    /// spans if need be.
    pub fn share_with(&mut self, ranks: usize) {
        self.limit = (Self::MAX_JOB_SPANS / ranks.max(1)).max(Self::MIN_RANK_SPANS);
        self.fit();
    }

    /// The index of `name`, which is added if it is new. If the table is full, the index is out of
    /// range and the span has no name.
    pub fn name(&mut self, name: &str) -> u16 {
        let known = self.names.iter().position(|known| known == name);
        if known.is_none() && self.names.len() < Self::MAX_NAMES {
            self.names.push(name.to_owned());
            return (self.names.len() - 1) as u16;
        }
        known.map_or(u16::MAX, |index| index as u16)
    }

    /// Adds an event. If it overlaps the track's previous span, its start is moved to that span's
    /// end.
    pub fn push(&mut self, track: Track, name: u16, time: Range<u64>) {
        let busy_ns = time.end.saturating_sub(time.start);
        let (start_ns, end_ns) = (time.start, time.end);
        self.push_span(track, Span { start_ns, end_ns, busy_ns, events: 1, name: Some(name) });
    }

    /// Adds a period in which `calls` calls were made but their records were lost.
    pub fn push_loss(&mut self, thread: u16, name: u16, time: Range<u64>, calls: u64) {
        let (start_ns, end_ns, events) = (time.start, time.end, calls.min(u32::MAX.into()) as u32);
        let span = Span { start_ns, end_ns, busy_ns: 0, events, name: Some(name) };
        self.push_span(Track::Calls(thread), span);
    }

    fn push_span(&mut self, track: Track, mut span: Span) {
        let spans = self.tracks.entry(track).or_default();
        if let Some(last) = spans.last_mut() {
            let goes_on =
                track == Track::Gaps && last.name == span.name && span.start_ns <= last.end_ns;
            span.start_ns = span.start_ns.max(last.end_ns);
            span.end_ns = span.end_ns.max(span.start_ns);
            if goes_on {
                last.end_ns = span.end_ns;
                return;
            } else if last.absorb(&span, self.resolution_ns) {
                return;
            }
        }
        spans.push(Span { end_ns: span.end_ns.max(span.start_ns), ..span });
        self.spans += 1;
        self.fit();
    }

    fn fit(&mut self) {
        if self.spans <= self.limit {
            return;
        }
        // Fold down to three quarters of the limit, so that the next span does not trigger another
        // pass.
        while self.spans > self.limit / 4 * 3 && self.resolution_ns < u64::MAX {
            self.resolution_ns = self.resolution_ns.saturating_mul(2).max(1000);
            for spans in self.tracks.values_mut() {
                spans.dedup_by(|next, last| last.absorb(next, self.resolution_ns));
            }
            self.spans = self.tracks.values().map(Vec::len).sum();
        }
    }
}

impl Span {
    /// Extends this span over `next` if together they last at most `resolution_ns`. Returns whether
    /// it did.
    fn absorb(&mut self, next: &Self, resolution_ns: u64) -> bool {
        let fits = resolution_ns > 0 && next.end_ns - self.start_ns <= resolution_ns;
        if fits {
            self.end_ns = next.end_ns;
            self.busy_ns = self.busy_ns.saturating_add(next.busy_ns);
            self.events = self.events.saturating_add(next.events);
            self.name = self.name.filter(|&name| next.name == Some(name));
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_timeline_keeps_its_long_calls_and_counts_the_rest() {
        let mut timeline = Timeline::for_one_of(10_000);
        let (short, long) = (timeline.name("MPI_Test"), timeline.name("MPI_Barrier"));
        let mut now = 0;
        for nth in 1..=100_000 {
            let (name, length) = if nth % 10_000 == 0 { (long, 50_000_000) } else { (short, 300) };
            timeline.push(Track::Calls(0), name, now..now + length);
            now += length + 200;
        }
        let spans = &timeline.tracks[&Track::Calls(0)];
        assert!(spans.len() <= Timeline::MIN_RANK_SPANS);
        assert!(spans.is_sorted_by(|a, b| a.end_ns <= b.start_ns));
        assert_eq!(spans.iter().map(|span| span.events).sum::<u32>(), 100_000);
        assert_eq!(spans.iter().filter(|it| (it.name, it.events) == (Some(long), 1)).count(), 10);
    }

    #[test]
    fn a_gap_that_goes_on_is_one_span() {
        let mut timeline = Timeline::for_one_of(1);
        for time in [0..10, 10..20, 30..40] {
            timeline.push(Track::Gaps, 0, time);
        }
        let gaps = timeline.tracks[&Track::Gaps].iter().map(|span| span.start_ns..span.end_ns);
        assert!(gaps.eq([0..20, 30..40]));
    }
}

//! Writes the ranks' timelines as a Perfetto trace.
//!
//! The format is protocol buffers, of which only varints and length-delimited fields are needed.
//! The field numbers are those in `protos/perfetto/trace` of Perfetto's source.

use lockstep_model::{RankTotals, Span, Timeline, Track};

use crate::report::{JobReport, Report};

mod trace {
    pub const PACKET: u64 = 1;
}

mod packet {
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const TRACK_DESCRIPTOR: u64 = 60;
}

mod descriptor {
    pub const UUID: u64 = 1;
    pub const NAME: u64 = 2;
    pub const PARENT: u64 = 5;
    pub const CHILD_ORDERING: u64 = 11;
    pub const SIBLING_ORDER: u64 = 12;
    pub const EXPLICIT_ORDERING: u64 = 3;
}

mod event {
    pub const ANNOTATION: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const TRACK: u64 = 11;
    pub const NAME: u64 = 23;
    pub const BEGIN: u64 = 1;
    pub const END: u64 = 2;
}

mod annotation {
    pub const UNSIGNED: u64 = 3;
    pub const NAME: u64 = 10;
}

/// An encoded protocol buffer message, built field by field.
#[derive(Default)]
struct Protobuf(Vec<u8>);

impl Protobuf {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn number(mut self, field: u64, value: u64) -> Self {
        self.varint(field << 3);
        self.varint(value);
        self
    }

    fn bytes(mut self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2);
        self.varint(value.as_ref().len() as u64);
        self.0.extend_from_slice(value.as_ref());
        self
    }
}

#[derive(Default)]
struct TraceWriter {
    trace: Protobuf,
    tracks: u64,
    /// The start of the earliest rank, which becomes time zero in the trace.
    origin_ns: u64,
}

pub fn of_report(report: &Report) -> Vec<u8> {
    let ranks = report.jobs.iter().flat_map(|job| &job.ranks);
    let origin_ns = ranks.filter_map(|rank| Some(rank.timeline.as_ref()?.start_ns)).min();
    let mut writer = TraceWriter { origin_ns: origin_ns.unwrap_or(0), ..TraceWriter::default() };
    for job in &report.jobs {
        writer.job(job);
    }
    writer.trace.0
}

impl TraceWriter {
    fn job(&mut self, job: &JobReport) {
        let parent = self.track(None, &format!("Job {}: {}", job.id, job.name));
        let has_worlds = job.ranks.iter().any(|rank| rank.world > 0);
        for rank in &job.ranks {
            let world =
                if has_worlds { format!("World {}, rank", rank.world) } else { "Rank".into() };
            if let Some(timeline) = &rank.timeline {
                self.rank(parent, &format!("{world} {}", rank.rank), rank, timeline);
            }
        }
    }

    /// Writes a rank's tracks as children of its job's track. They are not nested under a track for
    /// the rank, because Perfetto would show them collapsed.
    fn rank(&mut self, parent: u64, name: &str, rank: &RankTotals, timeline: &Timeline) {
        let first = self.track(Some(parent), name);
        if rank.partial {
            let (start_ns, end_ns) = (self.origin_ns, timeline.start_ns);
            let span = Span { start_ns, end_ns, busy_ns: 0, events: 1, name: None };
            self.slice(first, &span, Timeline::LATE, &[]);
        }
        for (&track, spans) in &timeline.tracks {
            let (uuid, things) = match track {
                Track::Calls(0) => (first, "calls"),
                Track::Calls(nth) => {
                    (self.track(Some(parent), &format!("{name}, thread {}", nth + 1)), "calls")
                }
                Track::Freezes => (self.track(Some(parent), &format!("{name}, frozen")), "freezes"),
                Track::Parks => (self.track(Some(parent), &format!("{name}, parked")), "parks"),
                Track::Gaps => (self.track(Some(parent), &format!("{name}, gaps")), "gaps"),
            };
            for span in spans {
                let name = span.name.and_then(|index| timeline.names.get(usize::from(index)));
                let details = [("count", span.events.into()), ("busy_ns", span.busy_ns)];
                match (name, span.events) {
                    (Some(name), 1) => self.slice(uuid, span, name, &[]),
                    (Some(name), _) => {
                        self.slice(uuid, span, &format!("{name} (several)"), &details)
                    }
                    (None, _) => self.slice(uuid, span, &format!("Several {things}"), &details),
                }
            }
        }
    }

    fn track(&mut self, parent: Option<u64>, name: &str) -> u64 {
        self.tracks += 1;
        let track = Protobuf::default()
            .number(descriptor::UUID, self.tracks)
            .bytes(descriptor::NAME, name)
            .number(descriptor::SIBLING_ORDER, self.tracks);
        let track = match parent {
            Some(parent) => track.number(descriptor::PARENT, parent),
            None => track.number(descriptor::CHILD_ORDERING, descriptor::EXPLICIT_ORDERING),
        };
        self.packet(Protobuf::default().bytes(packet::TRACK_DESCRIPTOR, track.0));
        self.tracks
    }

    fn slice(&mut self, track: u64, span: &Span, name: &str, details: &[(&str, u64)]) {
        let edge = |kind| Protobuf::default().number(event::TYPE, kind).number(event::TRACK, track);
        let annotate = |event: Protobuf, &(name, value): &(&str, u64)| {
            let named = Protobuf::default().bytes(annotation::NAME, name);
            event.bytes(event::ANNOTATION, named.number(annotation::UNSIGNED, value).0)
        };
        let begin = details.iter().fold(edge(event::BEGIN).bytes(event::NAME, name), annotate);
        for (time_ns, event) in [(span.start_ns, begin), (span.end_ns, edge(event::END))] {
            let timed = Protobuf::default()
                .number(packet::TIMESTAMP, time_ns.saturating_sub(self.origin_ns));
            self.packet(timed.bytes(packet::TRACK_EVENT, event.0));
        }
    }

    fn packet(&mut self, packet: Protobuf) {
        let packet = packet.number(packet::SEQUENCE, 1);
        self.trace = std::mem::take(&mut self.trace).bytes(trace::PACKET, packet.0);
    }
}

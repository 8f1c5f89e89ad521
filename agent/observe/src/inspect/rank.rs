//! Watches one rank, and concludes what it did.

use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use lockstep_abi::{Function, Kind};
use lockstep_model::look::{RankLook, Stance};
use procfs::process::MountInfo;

use super::address_space::{Files, Space};
use super::arguments;
use super::counters::ProbeCounters;
use super::freezer::Freezer;
use super::position::{self, Place};
use super::rank_list::ListedRank;
use super::thread::{State, Thread};

/// A look goes on for up to this long, for ranks that get little time on a core.
pub(super) const LONGEST: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 256;
/// A rank must be seen for this long, on a CPU or asleep, before anything is said of it.
const ENOUGH_S: f64 = 0.2;
/// Its share of time in MPI needs this long.
const ENOUGH_FOR_SHARE_S: f64 = 0.4;

pub(super) struct Subject<'a> {
    member: &'a ListedRank,
    pub space: Space,
    threads: Vec<Thread>,
    freezers: Vec<Freezer>,
    /// Why it has not been allowed to run, if it never has.
    halt: Option<Stance>,
    /// The time in which it was allowed to.
    free_s: f64,
    /// Whether its probes had seen `MPI_Finalize` when the look began.
    had_finished: bool,
}

impl<'a> Subject<'a> {
    pub fn open(
        member: &'a ListedRank,
        files: &Rc<Files>,
        mounts: &[MountInfo],
    ) -> io::Result<Self> {
        let pid = member.look.pid;
        // The kernel gives these files to root when a process's memory is not its user's to read.
        if fs::metadata(format!("/proc/{pid}/mem"))?.uid() != member.uid {
            return Err(io::Error::other("its memory is closed to its user"));
        }
        let tids = fs::read_dir(format!("/proc/{pid}/task"))?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(Self {
            member,
            space: Space::open(pid, files)?,
            threads: tids.take(MAX_THREADS).map(Thread::new).collect(),
            freezers: Freezer::all(pid, mounts),
            halt: None,
            free_s: 0.0,
            had_finished: member
                .counters
                .iter()
                .any(|it| it.clock.counters().block().finished_at.get() != 0),
        })
    }

    fn counters(&self) -> Option<&ProbeCounters> {
        self.member.counters.as_ref()
    }

    pub fn advance(&mut self, elapsed_s: f64) {
        for thread in &mut self.threads {
            thread.read_state(self.space.pid);
        }
        let halt = self.present_halt();
        let free_s = if halt.is_some() { 0.0 } else { elapsed_s };
        self.free_s += free_s;
        self.halt = halt.filter(|_| self.free_s == 0.0);
        for thread in &mut self.threads {
            thread.advance(&self.space, free_s);
        }
    }

    fn present_halt(&self) -> Option<Stance> {
        let any_is = |state| self.threads.iter().any(|thread| thread.state == state);
        let moment = self.counters().map(|counters| counters.clock.read());
        if moment.is_some_and(|moment| moment.is_frozen) {
            return Some(Stance::Frozen);
        } else if any_is(State::Running) {
            return None;
        }
        // A parked rank is frozen only because it waits, and is thawed for whatever it waits for.
        let is_parked = moment.is_some_and(|moment| moment.is_monitored);
        match self.freezers.iter().find(|freezer| freezer.is_frozen()) {
            Some(freezer) if freezer.is_ours => (!is_parked).then_some(Stance::Frozen),
            Some(_) => Some(Stance::FrozenByOther),
            None => (any_is(State::Stopped) && !is_parked).then_some(Stance::Stopped),
        }
    }

    /// Whether watching for longer would help, as on a crowded core.
    pub fn needs_more(&self) -> bool {
        self.threads.iter().any(|it| {
            let is_sampled = it.state == State::Running && it.sampling_error().is_none();
            let is_settled = matches!(it.sole_call(), Some((_, Ok(seen_s))) if seen_s >= ENOUGH_S);
            is_sampled && !is_settled && it.running_s + it.asleep_s < ENOUGH_FOR_SHARE_S + 0.05
        })
    }

    /// The thread that speaks for the rank: one whose calls return, one in a call, or the first.
    fn principal(&self) -> Option<&Thread> {
        let weight = |it: &&Thread| {
            let has_called = it.seconds.keys().any(Option::is_some);
            (has_called && it.sole_call().is_none(), has_called, it.tid == self.space.pid)
        };
        self.threads.iter().max_by_key(weight)
    }

    /// The rank's look without its frames, and their addresses.
    pub fn conclude(&self) -> (RankLook, Vec<u64>) {
        let mut look = RankLook { for_s: self.free_s, ..self.member.look.clone() };
        let Some(thread) = self.principal().filter(|thread| thread.state != State::Gone) else {
            look.obstacle = Some("it ended while it was watched".into());
            return (look, Vec::new());
        };
        let in_calls = thread.seconds.iter().filter_map(|(function, it)| Some(((*function)?, *it)));
        let usual = in_calls.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(function, _)| function);
        let booked =
            self.counters().and_then(ProbeCounters::call).filter(|_| thread.stacks.is_empty());
        let function = usual.or(booked.map(|(function, _)| function));
        look.function = function.map(|function| function.to_string());
        look.mpi_share =
            (thread.seen_s() >= ENOUGH_FOR_SHARE_S).then(|| thread.in_mpi_s() / thread.seen_s());
        match self.stance(thread, function) {
            Ok(stance) => look.stance = stance,
            Err(obstacle) => look.obstacle = Some(obstacle),
        }
        if let Some(function) = function.filter(|_| look.stance == Stance::Blocked) {
            self.describe_wait(thread, function, &mut look);
        } else if function.is_none() && self.halt.is_none() {
            let steady_s =
                self.counters().filter(|it| it.is_complete).and_then(ProbeCounters::steady_s);
            look.for_s = look.for_s.max(steady_s.unwrap_or(0.0));
        }
        // Of a rank that hardly calls MPI, what it does between the calls is the news.
        let is_busy =
            look.stance == Stance::Progressing && look.mpi_share.is_some_and(|it| it < 0.5);
        look.function.take_if(|_| is_busy);
        let example = thread.examples.get(&function.filter(|_| !is_busy));
        let frames =
            example.map(|(place, stack)| position::program_frames(&self.space, stack, *place));
        (look, frames.unwrap_or_default())
    }

    fn stance(&self, thread: &Thread, function: Option<Function>) -> Result<Stance, String> {
        let block = self.counters().map(|counters| counters.clock.counters().block());
        let kind = function.map(Function::kind);
        // A rank that finished during the look may have just sent what another waited for.
        let has_finished =
            self.had_finished || (kind == Some(Kind::Finalize) && thread.sole_call().is_some());
        let is_starting =
            block.is_some_and(|it| it.initializing.get() != 0 && it.started_at.get() == 0);
        if let Some(halt) = self.halt {
            return Ok(halt);
        } else if has_finished {
            return Ok(Stance::Finalized);
        } else if is_starting || kind == Some(Kind::Init) {
            return Ok(Stance::Starting);
        }
        let has_moved = self.counters().is_some_and(|counters| counters.steady_s().is_none());
        let is_booked = self.counters().and_then(ProbeCounters::call).is_some() && !has_moved;
        let only_polls = thread.seconds.keys().flatten().all(|it| it.kind() == Kind::Poll);
        let is_seen = thread.seen_s() >= ENOUGH_S;
        // A rank that yields while it waits gets hardly any of a core that it shares.
        let has_starved = self.free_s >= LONGEST.as_secs_f64() / 2.0;
        let enough_s = if has_starved { ENOUGH_S / 10.0 } else { ENOUGH_S };
        match (function, thread.sole_call()) {
            (Some(_), _) if only_polls && is_seen && thread.in_mpi_s() >= thread.seen_s() / 2.0 => {
                Ok(Stance::Polling)
            }
            _ if has_moved => Ok(Stance::Progressing),
            (_, Some((_, Ok(seen_s)))) if seen_s >= enough_s => Ok(Stance::Blocked),
            (Some(_), None) if !thread.stacks.is_empty() => Ok(Stance::Progressing),
            (Some(_), _) if is_booked => Ok(Stance::Blocked),
            (_, Some((_, Err(error)))) => {
                Err(format!("no breakpoint can tell whether the call returns: {error}"))
            }
            (None, _)
                if is_seen || self.counters().is_some_and(|counters| counters.is_complete) =>
            {
                Ok(self.outside(thread))
            }
            _ => Err(match thread.sampling_error() {
                Some(error) => format!("cannot sample it: {error}; try as root"),
                None if thread.stacks.is_empty() => "its stack cannot be read; try as root".into(),
                None => "it ran too little while it was watched".into(),
            }),
        }
    }

    fn outside(&self, thread: &Thread) -> Stance {
        // The first thread may sleep while the others work.
        let is_busy = |it: &Thread| it.state == State::Running || it.running_s > it.asleep_s;
        match thread {
            _ if thread.in_io_s > self.free_s / 2.0 => Stance::InIo,
            _ if thread.asleep_s < self.free_s / 2.0 => Stance::Computing,
            _ if self.others(thread, None).any(is_busy) => Stance::Computing,
            _ => Stance::Asleep,
        }
    }

    /// The threads beside `thread` that run the program's code. `caller` is where it calls MPI.
    fn others(&self, thread: &Thread, caller: Option<u64>) -> impl Iterator<Item = &Thread> {
        let tid = thread.tid;
        self.threads.iter().filter(move |other| {
            let is_the_programs = |(place, stack): &(Place, _)| {
                *place != Place::Outside || position::may_call_mpi(&self.space, stack, caller)
            };
            let is_unseen = other.stacks.is_empty() && other.state == State::Running;
            other.tid != tid
                && (other.tid == self.space.pid
                    || is_unseen
                    || other.stacks.iter().any(is_the_programs))
        })
    }

    fn describe_wait(&self, thread: &Thread, function: Function, look: &mut RankLook) {
        let caller = thread.sole_call().map(|(call, _)| call.returns_to);
        // A thread that listens while another computes is not waiting for anybody.
        if self
            .others(thread, caller)
            .any(|other| other.running_s >= ENOUGH_S && other.in_mpi_s() == 0.0)
        {
            look.stance = Stance::Computing;
            return;
        }
        look.has_other_threads = self.others(thread, caller).next().is_some();
        let stacks = thread.stacks.iter().map(|(_, stack)| stack);
        let wait = arguments::recover(&self.space, function, stacks, look);
        look.wait = Some(wait.unwrap_or_default());
        let Some(counters) = self.counters() else { return };
        if let Some((_, for_s)) = counters.call().filter(|&(booked, _)| booked == function) {
            (look.for_s, look.is_timed) = (for_s, true);
        } else if counters.counted.contains(function) {
            look.for_s = look.for_s.max(counters.steady_s().unwrap_or(0.0));
        }
    }
}

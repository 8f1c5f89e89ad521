//! Samples the threads of one rank, and concludes the rank's wait state.

use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use lockstep_abi::{CallKind, Function};
use lockstep_model::inspection::{RankInspection, WaitState};
use lockstep_sys::cgroup::FreezerState;
use lockstep_sys::process::family;
use procfs::process::MountInfo;

use super::address_space::{AddressSpace, FileTablesCache};
use super::arguments;
use super::counters::ProbeCounters;
use super::position::{self, StackPosition};
use super::python;
use super::rank_list::ListedRank;
use super::thread::{InspectedThread, ThreadState};

/// The longest inspection. It is reached only if ranks get little CPU time.
pub(super) const MAX_DURATION: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 256;
/// A rank must be sampled for this long, running or asleep, before its state is judged.
const MIN_SAMPLED_S: f64 = 0.2;
/// A rank must be sampled for this long before its share of time in MPI is reported.
const MIN_SAMPLED_FOR_SHARE_S: f64 = 0.4;

pub(super) struct InspectedRank<'a> {
    member: &'a ListedRank,
    pub space: AddressSpace,
    threads: Vec<InspectedThread>,
    freezers: Vec<FreezerState>,
    /// Set if the rank has been frozen or stopped throughout the inspection.
    halt: Option<WaitState>,
    /// Seconds of the inspection in which the rank was neither frozen nor stopped.
    runnable_s: f64,
    /// Whether the rank's probes had seen `MPI_Finalize` when the inspection began.
    had_finished: bool,
}

impl<'a> InspectedRank<'a> {
    pub fn open(
        member: &'a ListedRank,
        files: &Rc<FileTablesCache>,
        mounts: &[MountInfo],
    ) -> io::Result<Self> {
        let pid = member.inspection.pid;
        // The kernel makes root the owner of this file if the process is not dumpable. Its user may
        // not read its memory then, so must not be shown its stack either.
        if fs::metadata(format!("/proc/{pid}/mem"))?.uid() != member.uid {
            return Err(io::Error::other("its memory is closed to its user"));
        }
        let tids = fs::read_dir(format!("/proc/{pid}/task"))?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(Self {
            member,
            space: AddressSpace::open(pid, files)?,
            threads: tids.take(MAX_THREADS).map(InspectedThread::new).collect(),
            freezers: FreezerState::all(pid, mounts),
            halt: None,
            runnable_s: 0.0,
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
        let halt = self.current_halt();
        let runnable_s = if halt.is_some() { 0.0 } else { elapsed_s };
        self.runnable_s += runnable_s;
        self.halt = halt.filter(|_| self.runnable_s == 0.0);
        for thread in &mut self.threads {
            thread.advance(&self.space, runnable_s);
        }
    }

    fn current_halt(&self) -> Option<WaitState> {
        let any_is = |state| self.threads.iter().any(|thread| thread.state == state);
        let moment = self.counters().map(|counters| counters.clock.read());
        if moment.is_some_and(|moment| moment.is_frozen) {
            return Some(WaitState::Frozen);
        } else if any_is(ThreadState::Running) {
            return None;
        }
        // A parked rank does not count as frozen: it was parked because it waits in MPI, and is
        // thawed when its peer arrives.
        let is_parked = moment.is_some_and(|moment| moment.parking.is_some());
        match self.freezers.iter().find(|freezer| freezer.is_frozen()) {
            Some(freezer) if freezer.is_ours => (!is_parked).then_some(WaitState::Frozen),
            Some(_) => Some(WaitState::FrozenByOther),
            None => (any_is(ThreadState::Stopped) && !is_parked).then_some(WaitState::Stopped),
        }
    }

    /// Whether a running thread has too few samples so far, as on a crowded core.
    pub fn needs_more(&self) -> bool {
        self.threads.iter().any(|it| {
            let is_sampled = it.state == ThreadState::Running && it.sampling_error().is_none();
            let is_settled =
                matches!(it.sole_call(), Some((_, Ok(seen_s))) if seen_s >= MIN_SAMPLED_S);
            is_sampled && !is_settled && it.running_s + it.asleep_s < MIN_SAMPLED_FOR_SHARE_S + 0.05
        })
    }

    /// The thread whose state is reported for the rank. In order of preference: one whose MPI calls
    /// return, one that is in a call, and the main thread.
    fn representative(&self) -> Option<&InspectedThread> {
        let weight = |it: &&InspectedThread| {
            let has_called = it.seconds.keys().any(Option::is_some);
            (has_called && it.sole_call().is_none(), has_called, it.tid == self.space.pid)
        };
        self.threads.iter().max_by_key(weight)
    }

    /// The rank's result with only its Python frames, and the addresses of the frames inside those.
    pub fn conclude(&self, max_frames: usize) -> (RankInspection, Vec<u64>) {
        let mut inspection =
            RankInspection { for_s: self.runnable_s, ..self.member.inspection.clone() };
        let Some(thread) = self.representative().filter(|thread| thread.state != ThreadState::Gone)
        else {
            inspection.obstacle = Some("it ended while it was watched".into());
            return (inspection, Vec::new());
        };
        let in_calls = thread.seconds.iter().filter_map(|(function, it)| Some(((*function)?, *it)));
        let usual = in_calls.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(function, _)| function);
        let probed =
            self.counters().and_then(ProbeCounters::call).filter(|_| thread.stacks.is_empty());
        let function = usual.or(probed.map(|(function, _)| function));
        inspection.function = function.map(|function| function.to_string());
        inspection.mpi_share = (thread.seen_s() >= MIN_SAMPLED_FOR_SHARE_S)
            .then(|| thread.in_mpi_s() / thread.seen_s());
        match self.state(thread, function) {
            Ok(state) => inspection.state = state,
            Err(obstacle) => inspection.obstacle = Some(obstacle),
        }
        match (function, inspection.state) {
            (Some(function), WaitState::Blocked) => {
                self.describe_wait(thread, function, &mut inspection)
            }
            (_, WaitState::Polling) => self.describe_polls(thread, function, &mut inspection),
            (Some(function), WaitState::Finalized) => {
                arguments::recover(
                    &self.space,
                    Some(function),
                    thread.stacks_in(function),
                    &mut inspection,
                );
            }
            (None, _) if self.halt.is_none() => {
                let steady_s =
                    self.counters().filter(|it| it.is_complete).and_then(ProbeCounters::steady_s);
                inspection.for_s = inspection.for_s.max(steady_s.unwrap_or(0.0));
            }
            _ => {}
        }
        // For a rank that is mostly outside MPI, report where it computes and not its commonest
        // call.
        let is_busy = inspection.state == WaitState::Progressing
            && inspection.mpi_share.is_some_and(|it| it < 0.5)
            && function.is_none_or(|it| it.kind() != CallKind::Finalize);
        inspection.function.take_if(|_| is_busy);
        let example = thread.examples.get(&function.filter(|_| !is_busy));
        let frames = example.map(|(at, stack)| position::program_frames(&self.space, stack, *at));
        let mut frames = frames.unwrap_or_default();
        inspection.frames = python::frames(&self.space, thread.tid, max_frames);
        if !inspection.frames.is_empty() {
            let is_compiled =
                |it: &&u64| !self.space.file_name(**it).is_some_and(python::is_interpreter);
            frames.truncate(frames.iter().take(max_frames / 2).take_while(is_compiled).count());
        }
        (inspection, frames)
    }

    fn state(
        &self,
        thread: &InspectedThread,
        function: Option<Function>,
    ) -> Result<WaitState, String> {
        let block = self.counters().map(|counters| counters.clock.counters().block());
        let kind = function.map(Function::kind);
        // Ignore a finalize that began during the inspection: that rank may just have sent the
        // message that another was seen waiting for.
        let has_finished =
            self.had_finished || (kind == Some(CallKind::Finalize) && thread.sole_call().is_some());
        let is_starting =
            block.is_some_and(|it| it.initializing.get() != 0 && it.started_at.get() == 0);
        if let Some(halt) = self.halt {
            return Ok(halt);
        } else if has_finished && !thread.stacks.is_empty() {
            let runs_callback = |(at, stack): &(StackPosition, _)| matches!(at, StackPosition::Call(call) if position::has_callback(&self.space, stack, *call));
            // A callback may still communicate, as HDF5's does.
            let is_at_work = thread.stacks.iter().all(runs_callback);
            return Ok(if is_at_work { WaitState::Progressing } else { WaitState::Finalized });
        } else if has_finished {
            return Err("it has called MPI_Finalize, but its stack cannot be read".into());
        } else if is_starting || kind == Some(CallKind::Init) {
            return Ok(WaitState::Starting);
        }
        let has_moved = self.counters().is_some_and(|counters| counters.steady_s().is_none());
        let is_probed = self.counters().and_then(ProbeCounters::call).is_some() && !has_moved;
        let only_polls = thread.seconds.keys().flatten().all(|it| it.kind() == CallKind::Poll);
        let is_seen = thread.seen_s() >= MIN_SAMPLED_S;
        // A rank that calls `sched_yield` while it waits gets almost no time on a shared core, so
        // accept fewer samples after a long inspection.
        let has_starved = self.runnable_s >= MAX_DURATION.as_secs_f64() / 2.0;
        let enough_s = if has_starved { MIN_SAMPLED_S / 10.0 } else { MIN_SAMPLED_S };
        // A loop that sleeps between its polls is seldom sampled in one, so only counters show it.
        let naps = self.counters().is_some_and(|it| it.polling_s.is_some())
            && thread.asleep_s >= 0.6 * self.runnable_s
            && 2 * thread.stacks.iter().filter(|(_, it)| position::naps(&self.space, it)).count()
                > thread.stacks.len();
        match (function, thread.sole_call()) {
            _ if only_polls && naps => Ok(WaitState::Polling),
            (Some(_), _) if only_polls && is_seen && thread.in_mpi_s() >= thread.seen_s() / 2.0 => {
                Ok(WaitState::Polling)
            }
            _ if has_moved => Ok(WaitState::Progressing),
            (_, Some((_, Ok(seen_s)))) if seen_s >= enough_s => Ok(WaitState::Blocked),
            (Some(_), None) if !thread.stacks.is_empty() => Ok(WaitState::Progressing),
            (Some(_), _) if is_probed => Ok(WaitState::Blocked),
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

    fn outside(&self, thread: &InspectedThread) -> WaitState {
        // The main thread may sleep while other threads compute.
        let is_busy =
            |it: &InspectedThread| it.state == ThreadState::Running || it.running_s > it.asleep_s;
        match thread {
            _ if thread.in_io_s > self.runnable_s / 2.0 => WaitState::InIo,
            _ if thread.asleep_s < self.runnable_s / 2.0 => WaitState::Computing,
            _ if self.others(thread).any(is_busy) => WaitState::Computing,
            _ => WaitState::Asleep,
        }
    }

    /// The threads other than `thread` that may call MPI.
    fn others(&self, thread: &InspectedThread) -> impl Iterator<Item = &InspectedThread> {
        let (tid, may_call) = (thread.tid, |stack| position::may_call_mpi(&self.space, stack));
        self.threads.iter().filter(move |other| {
            let is_the_programs = match other.stacks.is_empty() {
                true => other.lost.as_ref().is_none_or(may_call),
                false => other
                    .stacks
                    .iter()
                    .any(|(at, it)| *at != StackPosition::Outside || may_call(it)),
            };
            other.tid != tid
                && other.state != ThreadState::Gone
                && (other.tid == self.space.pid || is_the_programs)
        })
    }

    /// Whether another thread computes. This one is then only a listener, and the rank is not waiting.
    fn computes_beside(&self, thread: &InspectedThread) -> bool {
        let enough_s = MIN_SAMPLED_S.min(self.runnable_s / 5.0);
        self.others(thread).any(|other| other.running_s >= enough_s && other.in_mpi_s() == 0.0)
    }

    /// Whether a call is slow because of its own work. MPI-IO can leave that to other threads.
    fn works_in_call(&self, thread: &InspectedThread, function: Function) -> bool {
        let is_at_work = |(at, stack): &(StackPosition, _)| matches!(at, StackPosition::Call(call) if position::works_in_call(&self.space, stack, *call));
        let serves_io = |it: &InspectedThread| it.tid != thread.tid && it.running_s > 0.0;
        let uses_files = function.kind() == CallKind::Io
            && (thread.asleep_s > thread.running_s || self.threads.iter().any(serves_io));
        uses_files
            || self.threads.iter().any(|it| it.in_io_s > 0.0)
            || thread.stacks.iter().any(is_at_work)
    }

    /// `function` is `None` for a loop that was sampled only in its sleep.
    fn describe_polls(
        &self,
        thread: &InspectedThread,
        function: Option<Function>,
        inspection: &mut RankInspection,
    ) {
        // A rank that has a child at work polls only to look in on its peers.
        if self.computes_beside(thread) || family(self.space.pid).len() > 1 {
            inspection.state = WaitState::Computing;
            return;
        }
        let stacks = function.into_iter().flat_map(|it| thread.stacks_in(it));
        let wait = arguments::recover(&self.space, function, stacks, inspection);
        inspection.wait = Some(wait.unwrap_or_default());
        inspection.for_s =
            inspection.for_s.max(self.counters().and_then(|it| it.polling_s).unwrap_or(0.0));
    }

    fn describe_wait(
        &self,
        thread: &InspectedThread,
        function: Function,
        inspection: &mut RankInspection,
    ) {
        let was_watched = thread.sole_call().is_some();
        if self.computes_beside(thread) {
            inspection.state = WaitState::Computing;
            return;
        }
        inspection.has_other_threads = self.others(thread).next().is_some();
        inspection.is_transferring = self.works_in_call(thread, function);
        let wait =
            arguments::recover(&self.space, Some(function), thread.stacks_in(function), inspection);
        if was_watched && thread.sole_call().is_none() {
            // The call returned while its requests were read.
            inspection.state = WaitState::Progressing;
            return;
        }
        inspection.wait = Some(wait.unwrap_or_default());
        let Some(counters) = self.counters() else { return };
        if let Some((_, for_s)) = counters.call().filter(|&(probed, _)| probed == function) {
            (inspection.for_s, inspection.is_timed) = (for_s, true);
        } else if counters.counted.contains(function) {
            inspection.for_s = inspection.for_s.max(counters.steady_s().unwrap_or(0.0));
        }
    }
}

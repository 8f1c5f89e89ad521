//! One observed rank: takes readings from its sources and hands them to its account.

use std::sync::Arc;

use lockstep_abi::{Function, FunctionSet, RankBlock};
use lockstep_model::{Phase, RankTotals};
use lockstep_sys::affinity;
use lockstep_sys::clock::{monotonic_ns, realtime_ns};
use lockstep_sys::schedstat::SchedstatFile;
use procfs::process::Process;

use super::resolver::{Resolved, Resolver};
use super::symbolize::UnnamedSites;
use crate::account::{RankAccount, TimelineBuilder};
use crate::counters::{CallCounters, RankClock, ThreadCounters, TraceReader};
use crate::discover::ProcessIdentity;
use crate::reading::{CallHistograms, RankReading, RankStatus, StackPlace, ThreadReading};
use crate::sample::Sampler;

pub(crate) struct ObservedRank {
    pub pid: u32,
    pub clock: RankClock,
    /// The functions that the source can have counted. Only their counters are read.
    pub functions: FunctionSet,
    /// Runs only while the probes do not cover all of the rank's MPI time.
    pub sampler: Option<Sampler>,
    pub account: RankAccount,
    pub resolver: Resolver,
    trace: Option<(TraceReader, TimelineBuilder)>,
    /// Set once the rank has left `MPI_Init`, by which time MPI has bound it to its CPUs.
    main_thread: Option<MainThread>,
}

impl ObservedRank {
    pub fn new(pid: u32, counters: Arc<dyn CallCounters>) -> Self {
        Self {
            pid,
            clock: RankClock::new(counters),
            functions: Function::all().collect(),
            sampler: None,
            account: RankAccount::default(),
            resolver: Resolver::default(),
            trace: None,
            main_thread: None,
        }
    }

    /// Records a timeline of single calls from now on.
    pub fn start_trace(&mut self, world_size: Option<u32>) {
        let reader = TraceReader::start(&self.clock);
        self.trace = Some((reader, TimelineBuilder::new(monotonic_ns(), world_size)));
    }

    pub fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    pub fn counters(&self) -> &Arc<dyn CallCounters> {
        self.clock.counters()
    }

    pub fn block(&self) -> &RankBlock {
        self.counters().block()
    }

    pub fn has_started(&self) -> bool {
        self.block().started_at.get() != 0
    }

    pub fn has_finished(&self) -> bool {
        self.block().finished_at.get() != 0
    }

    pub fn is_running(&self) -> bool {
        self.has_started() && !self.has_finished()
    }

    /// Reads every source and brings the account up to date. Returns the time on the rank's clock.
    pub fn advance(&mut self) -> u64 {
        let started_at = self.block().started_at.get();
        let mut clock = self.clock.read();
        if started_at == 0 {
            return clock.now;
        }
        clock.now = clock.now.max(self.account.now());
        let elapsed_ns = self.account.elapsed_ns(started_at, clock.now);
        let mut threads = Vec::new();
        self.clock.counters().each_thread(|thread| {
            let samples = match (&mut self.sampler, thread.tid) {
                (Some(sampler), Some(tid)) => sampler.read(tid, elapsed_ns),
                _ => Default::default(),
            };
            let calls = thread.calls(self.functions, clock.now);
            threads.push(ThreadReading { index: thread.index, calls, samples });
        });
        let any_inside_ns = self.block().any_inside.read(clock.now);
        self.account.add(&RankReading { started_at, clock, threads, any_inside_ns });
        self.read_trace();
        clock.now
    }

    /// Accounts for everything that was waiting for more samples or for the next window.
    pub fn settle(&mut self) {
        self.account.settle();
        if self.has_started() {
            self.read_trace();
        }
    }

    fn read_trace(&mut self) {
        if let Some((reader, timeline)) = &mut self.trace {
            let reading = reader.read(self.account.now_with_freezes());
            timeline.add(reading, self.account.coverage, self.account.untimed_calls());
        }
    }

    /// Keeps the totals of a thread that had exited by the last [`advance`](Self::advance).
    pub fn end_thread(&mut self, thread: &ThreadCounters) {
        let mut histograms = CallHistograms::default();
        thread.add_histograms_to(&mut histograms);
        self.account.end_thread(thread.index, &thread.tables(), &histograms);
        if let Some((reader, timeline)) = &mut self.trace {
            reader.forget(thread.index);
            timeline.forget(thread.index);
        }
        if let (Some(sampler), Some(tid)) = (&mut self.sampler, thread.tid) {
            sampler.forget(tid);
        }
    }

    /// Collects what can be learnt only while the process lives, if that is due. Returns the part
    /// that can block, as a task for a worker.
    pub fn resolve(&mut self) -> Option<impl FnOnce() -> Resolved + Send + use<>> {
        if !self.has_started() || !self.resolver.is_due(self.has_finished()) {
            return None;
        }
        self.main_thread.get_or_insert_with(|| MainThread::open(self.pid)).read();
        self.resolver.task(self.pid, self.clock.counters(), &self.account)
    }

    /// Where the thread's latest sample was, if the thread is being sampled.
    pub fn last_sample(&self, tid: u32) -> Option<StackPlace> {
        self.sampler.as_ref()?.last_place(tid)
    }

    /// The totals as of the last [`advance`](Self::advance).
    pub fn totals(&self) -> RankTotals {
        self.account.totals(&self.status(false))
    }

    /// The last totals, with all detail. The call sites still lack their names, and are added to
    /// `unnamed`.
    pub fn final_totals(
        &mut self,
        identity: &ProcessIdentity,
        unnamed: &mut UnnamedSites,
    ) -> RankTotals {
        let mut tables = Vec::new();
        self.counters().each_thread(|thread| tables.push((thread.index, thread.tables())));
        let age_ns = self.counters().time().saturating_sub(self.block().started_at.get());
        let start_unix_s = realtime_ns().saturating_sub(age_ns) as f64 / 1e9;
        let world_rank = |addressee| {
            let rank = self.resolver.world_rank(addressee, identity.rank)?;
            identity.world_size.is_none_or(|size| rank < size).then_some(rank)
        };
        let mut totals =
            self.account.final_totals(&self.status(true), &tables, start_unix_s, world_rank);
        for site in &mut totals.call_sites {
            self.resolver.locate(self.pid, site, unnamed);
        }
        if let Some((reader, timeline)) = self.trace.take() {
            let timeline = timeline.finish(reader.finish(), self.account.coverage.sampled);
            totals.timeline = Some(Arc::new(timeline));
        }
        totals
    }

    fn status(&self, is_gone: bool) -> RankStatus {
        let mut histograms = CallHistograms::default();
        self.counters().each_thread(|thread| thread.add_histograms_to(&mut histograms));
        RankStatus {
            pid: self.pid,
            phase: if is_gone { Phase::Finished } else { self.phase() },
            is_gone,
            finalized: self.has_finished(),
            missed_init: self.counters().missed_init(),
            has_unrecorded_calls: self.block().unrecorded.get() != 0,
            cost: self.counters().cost(),
            histograms,
            cpus: self.main_thread.as_ref().map(|thread| thread.cpus.clone()).unwrap_or_default(),
            queued_ns: self.main_thread.as_ref().and_then(MainThread::queued_ns),
        }
    }

    fn phase(&self) -> Phase {
        if self.has_finished() {
            return Phase::Finished;
        } else if !self.has_started() {
            return Phase::Starting;
        } else if self.account.is_frozen() {
            return Phase::Frozen;
        }
        let mut phases = Vec::new();
        self.counters().each_thread(|thread| {
            let sample = thread.tid.and_then(|tid| self.last_sample(tid));
            phases.extend(self.account.phase_in_mpi(thread.current_call(), sample));
        });
        phases.into_iter().min().unwrap_or_else(|| {
            let stat = Process::new(self.pid.cast_signed()).and_then(|process| process.stat());
            match stat.map(|stat| stat.state) {
                Ok('R') => Phase::Computing,
                Ok('D') => Phase::Io,
                _ => Phase::Idle,
            }
        })
    }
}

/// The CPU affinity of a rank's main thread, and its time in the run queue.
struct MainThread {
    cpus: Vec<u32>,
    schedstat: SchedstatFile,
    /// The kernel's run-queue total at the first reading, and at the latest.
    queued_ns: Option<[u64; 2]>,
}

impl MainThread {
    fn open(pid: u32) -> Self {
        let cpus = affinity::get(pid).unwrap_or_default();
        let schedstat = SchedstatFile::open(pid, pid);
        Self {
            cpus: cpus.into_iter().map(|cpu| cpu as u32).collect(),
            queued_ns: schedstat.read().map(|it| [it.queued_ns; 2]),
            schedstat,
        }
    }

    fn read(&mut self) {
        if let (Some([_, latest]), Some(now)) = (&mut self.queued_ns, self.schedstat.read()) {
            *latest = now.queued_ns;
        }
    }

    fn queued_ns(&self) -> Option<u64> {
        self.queued_ns.map(|[first, latest]| latest.saturating_sub(first))
    }
}

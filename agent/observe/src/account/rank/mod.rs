//! One rank's running totals, from either route's blocks.

mod report;

use std::collections::BTreeMap;

use lockstep_abi::probe::ThreadSlot;
use lockstep_abi::{Function, FunctionSet, Kind, RankBlock, SpanRing, ThreadBlock};
use lockstep_model::{Phase, Route};
use procfs::process::Process;

use self::report::Histograms;
use crate::account::detail::{
    Gathered, Inspected, Inspection, PhaseSteps, Placement, TimeClass, Tracer,
};
use crate::account::thread::{CallReading, Coverage, Entry, StackPlace, ThreadAccount, union};
use crate::counters::clock::{Moment, RankClock, Source};
use crate::sample::sampler::Sampler;

/// A call that has lasted this long is waiting, whatever it is.
const WAITING_AFTER_NS: u64 = 1_000_000;

/// A thread that has called MPI.
pub(crate) struct Thread<'a> {
    pub index: u32,
    pub block: &'a ThreadBlock,
    /// Its id and slot, if it is probed.
    pub probed: Option<(u32, &'a ThreadSlot)>,
    /// Its latest calls, if there is room to trace it.
    pub spans: Option<&'a SpanRing>,
}

impl Source {
    pub fn each_thread(&self, mut visit: impl FnMut(Thread)) {
        match self {
            Self::Probes(lease) => lease.threads.lock().iter().for_each(|thread| {
                visit(Thread {
                    index: thread.index,
                    block: &thread.slot.block,
                    probed: Some((thread.tid, &thread.slot)),
                    spans: thread.spans.as_deref(),
                });
            }),
            Self::Shim(segment) => {
                let used = segment.threads.iter().take(segment.rank.threads.get() as usize);
                for (index, block) in (0..).zip(used) {
                    let spans = segment.spans.get(index as usize);
                    visit(Thread { index, block, probed: None, spans });
                }
            }
        }
    }
}

/// What is kept of the threads that have ended.
#[derive(Default)]
struct Ended {
    entries: BTreeMap<Function, Entry>,
    histograms: Histograms,
    gathered: Gathered,
}

pub(crate) struct Rank {
    pid: u32,
    pub clock: RankClock,
    /// The functions whose tallies can be in use.
    pub functions: FunctionSet,
    pub coverage: Coverage,
    pub sampler: Option<Sampler>,
    /// Functions that had no probes for part of the run, or have none at all.
    pub uncounted: FunctionSet,
    /// Whether the probes came after `MPI_Init`.
    pub attached_late: bool,
    /// What observing has cost it outside its probes and the PMPI library.
    sampling_ns: u64,
    /// By thread index.
    pub accounts: BTreeMap<u32, ThreadAccount>,
    ended: Ended,
    advanced: Moment,
    any_inside_ns: u64,
    mpi_ns: u64,
    pub phases: PhaseSteps,
    pub inspection: Inspection,
    pub tracer: Option<Tracer>,
    /// Set once it has started.
    placement: Option<Placement>,
}

impl Rank {
    pub fn new(pid: u32, source: Source) -> Self {
        Self {
            pid,
            clock: RankClock::new(source),
            functions: Function::all().collect(),
            coverage: Coverage::default(),
            sampler: None,
            uncounted: FunctionSet::default(),
            attached_late: false,
            sampling_ns: 0,
            accounts: BTreeMap::new(),
            ended: Ended::default(),
            advanced: Moment::default(),
            any_inside_ns: 0,
            mpi_ns: 0,
            phases: PhaseSteps::default(),
            inspection: Inspection::default(),
            tracer: None,
            placement: None,
        }
    }

    pub fn block(&self) -> &RankBlock {
        self.clock.source().block()
    }

    pub fn route(&self) -> Route {
        match self.clock.source() {
            Source::Probes(_) => Route::Ebpf,
            Source::Shim(_) => Route::Pmpi,
        }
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

    /// Brings the totals up to the present, and returns that on the rank's clock.
    pub fn advance(&mut self) -> u64 {
        let started_at = self.block().started_at.get();
        let moment = self.clock.moment();
        if started_at == 0 {
            return moment.now;
        }
        let now = moment.now.max(self.advanced.now);
        let elapsed = now.saturating_sub(self.advanced.now.max(started_at));
        let mut times = Vec::new();
        self.clock.source().each_thread(|thread| {
            let sampled = self.sampler.as_mut().zip(thread.probed);
            let profile = sampled
                .map(|(sampler, (tid, _))| sampler.profile(tid, elapsed))
                .unwrap_or_default();
            let readings = self
                .functions
                .iter()
                .filter_map(|f| Some((f, CallReading::of(&thread.block.tallies[f.index()], now)?)));
            times.push(self.accounts.entry(thread.index).or_default().advance(
                elapsed,
                readings,
                self.coverage,
                &profile,
            ));
        });
        let any_inside = self.block().any_inside.read(now);
        let measured =
            any_inside.saturating_sub(std::mem::replace(&mut self.any_inside_ns, any_inside));
        self.mpi_ns = self.mpi_ns.saturating_add(union(
            &times,
            elapsed,
            self.coverage.sampled.is_empty().then_some(measured),
        ));
        self.sampling_ns +=
            self.sampler.as_mut().map_or(0, |sampler| std::mem::take(&mut sampler.spent_ns));
        self.advanced =
            Moment { now, frozen_ns: moment.frozen_ns.max(self.advanced.frozen_ns), ..moment };
        self.record_history();
        now
    }

    fn running_ns(&self) -> u64 {
        self.advanced.now.saturating_sub(self.block().started_at.get())
    }

    /// Adds what is new to the phases and the timeline.
    fn record_history(&mut self) {
        let (mut times, mut untimed) = ([0.0; 4], 0_u64);
        let live = self.accounts.values().flat_map(|account| &account.entries);
        for (function, entry) in live.chain(&self.ended.entries) {
            times[TimeClass::of(function.kind()) as usize] += entry.time_ns as f64;
            untimed = untimed.saturating_add(entry.seen.untimed);
        }
        let Moment { now, frozen_ns, .. } = self.advanced;
        times[TimeClass::Frozen as usize] = frozen_ns as f64;
        self.phases.extend(self.running_ns().saturating_add(frozen_ns), self.mpi_ns, times);
        if let Some(tracer) = &mut self.tracer {
            let unprobed = self.coverage.shed | self.coverage.unprobed;
            tracer.gather(&self.clock, now.saturating_add(frozen_ns), unprobed, untimed);
        }
    }

    /// Looks at the process from outside. Returns the part of that which needs a worker, if any.
    pub fn inspect(&mut self) -> Option<impl FnOnce() -> Inspected + Send + use<>> {
        (self.has_started() && self.inspection.is_due(self.has_finished())).then_some(())?;
        self.placement.get_or_insert_with(|| Placement::of(self.pid)).look();
        self.inspection.task(self.pid, self.clock.source(), &self.accounts, self.uncounted)
    }

    /// Accounts for all that still waits for samples or for a window.
    pub fn settle(&mut self) {
        let times: Vec<u64> =
            self.accounts.values_mut().map(ThreadAccount::divide_unsampled).collect();
        self.mpi_ns = self.mpi_ns.saturating_add(times.into_iter().max().unwrap_or(0));
        self.accounts.values_mut().for_each(|account| account.settle(None));
        if self.has_started() {
            self.record_history();
        }
    }

    /// Keeps the totals of a thread that had ended by the last [`advance`](Self::advance), and
    /// frees its slot.
    pub fn end_thread(&mut self, index: u32, tid: u32) {
        let Source::Probes(lease) = self.clock.source() else { return };
        let Some(thread) =
            lease.threads.lock().extract_if(.., |t| (t.index, t.tid) == (index, tid)).next()
        else {
            return;
        };
        let mut account = self.accounts.remove(&index).unwrap_or_default();
        account.settle(None);
        account.merge_into(&mut self.ended.entries);
        self.ended.histograms.add(&thread.slot.block);
        self.ended.gathered.add(&thread.slot.block, &account, self.advanced.now);
        if let Some(tracer) = &mut self.tracer {
            tracer.forget(index);
        }
        if let Some(sampler) = &mut self.sampler {
            sampler.forget(tid);
        }
    }

    fn phase(&self) -> Phase {
        if self.has_finished() {
            return Phase::Finished;
        } else if !self.has_started() {
            return Phase::Starting;
        } else if self.advanced.is_frozen {
            return Phase::Frozen;
        }
        let mut phases = Vec::new();
        self.clock.source().each_thread(|thread| phases.extend(self.phase_in_mpi(&thread)));
        phases.into_iter().min().unwrap_or_else(|| {
            match Process::new(self.pid.cast_signed())
                .and_then(|process| process.stat())
                .map(|stat| stat.state)
            {
                Ok('R') => Phase::Computing,
                Ok('D') => Phase::Io,
                _ => Phase::Idle,
            }
        })
    }

    fn phase_in_mpi(&self, thread: &Thread) -> Option<Phase> {
        let since = thread.block.since.get();
        let probed = Function::from_index(thread.block.function.get() as usize)
            .filter(|&function| since != 0 && !self.coverage.sampled.contains(function));
        let (function, lasted_ns) = match probed {
            Some(function) => (function, self.advanced.now.saturating_sub(since)),
            None => match self.sampler.as_ref()?.last_place(thread.probed?.0)? {
                StackPlace::Call(function) if self.coverage.sampled.contains(function) => {
                    (function, 0)
                }
                StackPlace::Library => return Some(Phase::Communicating),
                _ => return None,
            },
        };
        Some(match function.kind() {
            Kind::Io => Phase::Io,
            Kind::Wait | Kind::Poll | Kind::Receive => Phase::Waiting,
            _ if lasted_ns >= WAITING_AFTER_NS => Phase::Waiting,
            _ => Phase::Communicating,
        })
    }
}

//! Carries out the governor's decisions for one probed process.
//!
//! Slow work is handed back as tasks, so that the watcher can run it on another thread.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lockstep_abi::probe::RankSlot;
use lockstep_abi::{Function, FunctionSet, MpiAbi, Word};

use crate::account::rank::Rank;
use crate::account::thread::{Coverage, StackPlace};
use crate::account::window::OpenWindow;
use crate::binary::mapping::Mapping;
use crate::binary::{MpiGlobals, ProbePlan};
use crate::budget::governor::{DEPTH_NS, FREE_CALLS, Governor, Spending};
use crate::budget::selection::Ration;
use crate::counters::clock::Source;
use crate::discover::scan::MappedMpi;
use crate::probe::{BpfPrograms, LinkKind, LinkTarget, Linker, ProbeLink};
use crate::sample::sampler::Sampler;
use crate::sample::unwinder::{StackUnwinder, UnwindTables};
use crate::service::api::Budget;

/// Gaps at the start of a window that are left out, while caches and the agent settle.
const WARM_UP_GAPS: u64 = 16;
/// Hits between two alarms. The functions that stay must not wake us at each call while in debt.
const QUIET_HITS: u64 = 200;
/// The budget for sampling when there is none for probes.
const DEFAULT_BUDGET: f64 = 0.01;
/// Unwind tables are read again no more often than this.
const RELOAD_NS: u64 = 5_000_000_000;

pub(crate) struct Relinked {
    links: Vec<ProbeLink>,
    pub stale: Vec<ProbeLink>,
    pub failure: Option<io::Error>,
    /// Whether the rank had started by the time the probes were in place.
    had_started: bool,
}

pub(crate) struct Probing {
    linker: Arc<Linker>,
    target: Arc<LinkTarget>,
    library: Mapping,
    bias: u64,
    /// The code in which every call is MPI's own; empty if there is none.
    internal: Range<u64>,
    budget: Budget,
    governor: Option<Governor>,
    /// For all that the process can call.
    plans: Vec<Arc<ProbePlan>>,
    ration: Ration,
    probeable: FunctionSet,
    /// What the process can call and gets no probes.
    unprobed: FunctionSet,
    /// `None` while a task has them.
    links: Option<Vec<ProbeLink>>,
    attached: FunctionSet,
    ever_attached: FunctionSet,
    window: OpenWindow,
    /// Whether a task is starting the sampler, and when the last one began.
    starting_sampler: (bool, u64),
}

impl Probing {
    pub fn start(
        pid: u32,
        found: MappedMpi,
        probes: &BpfPrograms,
        budget: Budget,
    ) -> io::Result<(Self, Rank)> {
        let lease = probes.lease()?;
        let governor = match budget {
            Budget::Share(share) => {
                Some(Governor::new(share, lockstep_sys::clock::kernel_monotonic_ns()))
            }
            Budget::Off => None,
        };
        let meter = &lease.slot.meter;
        meter.hit_ns[0].set(probes.costs.emulated);
        meter.hit_ns[1].set(probes.costs.stepped);
        meter.price.set(governor.as_ref().map_or(0, Governor::price));
        meter.depth_ns.set(DEPTH_NS);
        meter.allowance.set(FREE_CALLS + 1);
        lease.slot.request_space.set(new_request_space());
        let mut rank = Rank::new(pid, Source::Probes(Arc::clone(&lease)));
        let mut probing = Self {
            linker: Arc::clone(&probes.linker),
            target: Arc::new(LinkTarget::new(pid, found.file, lease)),
            internal: if found.library.holds_only_mpi {
                found.mapping.addresses.clone()
            } else {
                0..0
            },
            library: found.mapping,
            bias: found.bias,
            budget,
            governor,
            plans: Vec::new(),
            ration: Ration::new(probes.linker.kind),
            probeable: FunctionSet::default(),
            unprobed: FunctionSet::default(),
            links: Some(Vec::new()),
            attached: FunctionSet::default(),
            ever_attached: FunctionSet::default(),
            window: OpenWindow::default(),
            starting_sampler: (false, 0),
        };
        probing.set_landmarks(&mut rank, found.globals);
        probing.widen(found.functions, found.plans, &found.callers);
        Ok((probing, rank))
    }

    /// Tells the probes how to read the library's arguments. Open MPI 6 keeps what says so in a
    /// second file, which can be mapped after the first was surveyed.
    pub fn set_landmarks(&self, rank: &mut Rank, globals: MpiGlobals) {
        let slot = self.slot();
        if MpiAbi::from_word(slot.abi.get()) != MpiAbi::Unknown {
            return;
        }
        let set = |words: [&Word; 2], values: Option<[u64; 2]>| {
            for (word, value) in words.into_iter().zip(values.unwrap_or_default()) {
                word.set(value);
            }
        };
        set([&slot.layout.world, &slot.layout.own], globals.abi.predefined_communicators());
        set(slot.predefined_at.each_ref(), globals.predefined_at);
        set([&slot.datatypes.direct_at, &slot.datatypes.stride], globals.datatypes.map(Into::into));
        slot.abi.set(globals.abi.to_word());
        rank.inspection.globals = Some(globals);
    }

    /// Whether this is the library that is probed, where it was. If not, the process is a new one.
    pub fn is_for(&self, found: &MappedMpi) -> bool {
        (self.library.file, self.bias) == (found.mapping.file, found.bias)
    }

    pub fn slot_index(&self) -> u32 {
        self.target.lease.index
    }

    fn slot(&self) -> &RankSlot {
        &self.target.lease.slot
    }

    /// The process has loaded code that can call these functions.
    pub fn widen(
        &mut self,
        functions: FunctionSet,
        plans: Vec<Arc<ProbePlan>>,
        callers: &[Range<u64>],
    ) {
        self.slot().callers.iter().zip(callers).for_each(|(span, caller)| span.set(caller));
        let known = self.probeable | self.unprobed;
        let callable = (known | functions).iter().count();
        for plan in plans.into_iter().filter(|plan| !known.contains(plan.function)) {
            if self.ration.grants(&plan, callable) {
                self.probeable.insert(plan.function);
            }
            self.plans.push(plan);
        }
        let counted: FunctionSet =
            functions.iter().filter(|function| !function.kind().is_lifecycle()).collect();
        self.unprobed = (self.unprobed | counted) - self.probeable;
    }

    fn spending(&self) -> Spending {
        let spent =
            |function: Function| (function, self.slot().meter.spent_ns[function.index()].get());
        self.probeable.iter().map(spent).filter(|&(_, cost)| cost > 0).collect()
    }

    pub fn on_overspent(&mut self, rank: &mut Rank) {
        let (now, spent) = (rank.clock.moment().now, self.spending());
        if !self.follow_parking(rank)
            && let Some(governor) = &mut self.governor
        {
            governor.on_overspent(now, &spent);
        }
        self.apply(rank);
        self.slot().meter.quiet_hits.set(QUIET_HITS);
        self.slot().meter.alarmed.set(0);
    }

    pub fn on_tick(&mut self, rank: &mut Rank, window_due: bool) {
        let (now, spent) = (rank.advance(), self.spending());
        // Parking needs the probes back now.
        let window_due = self.follow_parking(rank) || window_due;
        let in_step = self.is_in_step(rank);
        if rank.coverage.shed.is_empty() && now.saturating_sub(self.window.opened) >= DEPTH_NS / 5 {
            self.close_window(rank, now);
            self.open_window(rank, now);
        }
        let meter = &self.target.lease.slot.meter;
        // One slow removal must not put off windows for long. Classic probes are always slow to go.
        if self.linker.kind == LinkKind::Multi {
            meter.paid_until.set(meter.paid_until.get().min(now + DEPTH_NS / 2));
        }
        if let Some(governor) = &mut self.governor {
            governor.on_tick(now, &spent, meter.paid_until.get(), window_due, in_step);
        }
        self.apply(rank);
    }

    /// Gives a rank that is being parked its larger budget, and a full bucket. Says if it is new.
    fn follow_parking(&mut self, rank: &Rank) -> bool {
        let (moment, meter) = (rank.clock.moment(), &self.target.lease.slot.meter);
        let Some(governor) = &mut self.governor else { return false };
        let is_raised = governor.set_parking(moment.is_watched);
        meter.price.set(governor.price());
        if is_raised {
            meter.paid_until.set(0);
        }
        is_raised
    }

    /// Whether no thread is in a call that began while its probes were shed.
    fn is_in_step(&self, rank: &Rank) -> bool {
        let mut in_step = true;
        rank.clock.source().each_thread(|thread| {
            let has_called = thread.probed.is_some_and(|(_, slot)| slot.resumed_at.get() != 0);
            let account = rank.accounts.get(&thread.index);
            // The share remembers the past, so a thread that has just hung still has a high one.
            let sampled = rank.sampler.as_ref().zip(thread.probed);
            let place = sampled.and_then(|(sampler, (tid, _))| sampler.last_place(tid));
            in_step &= has_called
                || (place.is_none_or(|place| place == StackPlace::Program)
                    && account.is_none_or(|account| account.useful_share() > 0.5));
        });
        in_step
    }

    /// Makes the slot and the accounts follow the governor. A function is muted before its probes
    /// go and until they are back, so that no call is half seen.
    fn apply(&mut self, rank: &mut Rank) {
        let (hot, shed) = self.governor.as_ref().map(|g| (g.hot(), g.shed())).unwrap_or_default();
        let shed = shed | (hot - self.attached);
        let unprobed = self.unprobed;
        let coverage = Coverage { sampled: hot | unprobed | escaping(rank), shed, unprobed };
        rank.uncounted = rank.uncounted | self.unprobed;
        if coverage == rank.coverage {
            return;
        }
        let slot = &self.target.lease.slot;
        slot.meter.price.set(self.governor.as_ref().map_or(0, Governor::price));
        let mute = |functions: FunctionSet| {
            slot.muted.iter().zip(functions.words()).for_each(|(word, bits)| word.set(bits))
        };
        if (shed | unprobed).hides_reused_requests() {
            slot.request_space.set(0);
        } else if slot.request_space.get() == 0 {
            slot.request_space.set(new_request_space());
        }
        mute(shed | rank.coverage.shed);
        let internal = if shed.is_empty() { 0..0 } else { self.internal.clone() };
        slot.internal.set(&internal);

        let now = rank.advance();
        // A call that was in progress when its probes went has no end, so its clock must be stopped.
        rank.clock.source().each_thread(|thread| {
            (rank.coverage.shed - shed)
                .iter()
                .for_each(|function| thread.block.tallies[function.index()].time.stop(now));
        });
        let was_open = rank.coverage.shed.is_empty();
        if was_open && !shed.is_empty() {
            self.close_window(rank, now);
        } else if !was_open && shed.is_empty() {
            self.open_window(rank, now);
            self.slot().warm_up.set(WARM_UP_GAPS);
        }
        self.slot().muted.iter().zip(shed.words()).for_each(|(word, bits)| word.set(bits));
        if coverage.sampled.is_empty() {
            rank.settle();
            rank.sampler = None;
        }
        rank.coverage = coverage;
    }

    fn open_window(&mut self, rank: &Rank, now: u64) {
        self.window = OpenWindow::open(rank, self.probeable, now);
    }

    fn close_window(&mut self, rank: &mut Rank, now: u64) {
        let hit_ns = self.slot().meter.cost(false);
        std::mem::take(&mut self.window).close(rank, self.probeable, hit_ns, now);
    }

    /// The task that brings the probes to what is wanted, if they are not there and none is running.
    pub fn relink(&mut self, rank: &Rank) -> Option<impl FnOnce() -> Relinked + Send + use<>> {
        let shed = self.governor.as_ref().map(Governor::shed).unwrap_or_default();
        let wanted =
            if rank.has_finished() { FunctionSet::default() } else { self.probeable - shed };
        let mut links = self.links.take_if(|_| wanted != self.attached)?;
        let plans: Vec<_> =
            self.plans.iter().filter(|plan| wanted.contains(plan.function)).cloned().collect();
        let (linker, target) = (Arc::clone(&self.linker), Arc::clone(&self.target));
        Some(move || {
            let (stale, failure) = match linker.relink(&target, &mut links, &plans) {
                Ok(stale) => (stale, None),
                Err(error) => (std::mem::take(&mut links), Some(error)),
            };
            Relinked {
                links,
                stale,
                failure,
                had_started: target.lease.slot.block.started_at.get() != 0,
            }
        })
    }

    pub fn on_relinked(&mut self, rank: &mut Rank, relinked: &mut Relinked) {
        self.attached =
            relinked.links.iter().fold(FunctionSet::default(), |all, link| all | link.functions);
        self.links = Some(std::mem::take(&mut relinked.links));
        if relinked.had_started {
            rank.attached_late |= self.ever_attached.is_empty();
            rank.uncounted = rank.uncounted | (self.attached - self.ever_attached);
        }
        self.ever_attached = self.ever_attached | self.attached;
        rank.functions = self.ever_attached;
        self.apply(rank);
    }

    pub fn take_links(&mut self) -> Vec<ProbeLink> {
        self.links.take().unwrap_or_default()
    }

    /// The task that starts the sampler or refreshes its tables, if that is needed.
    pub fn sample(
        &mut self,
        rank: &Rank,
        tables: &Arc<UnwindTables>,
    ) -> Option<impl FnOnce() -> io::Result<Sampler> + Send + use<>> {
        let now = lockstep_sys::clock::monotonic_ns();
        let (is_starting, began) = self.starting_sampler;
        let is_needed = rank.is_running() && !rank.coverage.sampled.is_empty();
        let is_due = now - began >= RELOAD_NS;
        if !is_needed
            || is_starting
            || !rank.sampler.as_ref().is_none_or(|sampler| sampler.unwinder.is_stale && is_due)
        {
            return None;
        }
        self.starting_sampler = (true, now);
        let mut tids = Vec::new();
        rank.clock.source().each_thread(|thread| tids.extend(thread.probed.map(|(tid, _)| tid)));
        let budget = if let Budget::Share(share) = self.budget { share } else { DEFAULT_BUDGET };
        let (pid, bias, internal) = (self.target.pid, self.bias, self.internal.clone());
        let (plans, tables) = (self.plans.clone(), Arc::clone(tables));
        Some(move || {
            Sampler::start(
                pid,
                &tids,
                budget,
                StackUnwinder::load(pid, &plans, bias, internal, &tables),
            )
        })
    }

    pub fn on_sampler(&mut self, rank: &mut Rank, sampler: Sampler) {
        self.starting_sampler.0 = false;
        rank.advance();
        rank.sampler = (!rank.coverage.sampled.is_empty()).then_some(sampler);
    }
}

/// See [`RankSlot::request_space`].
fn new_request_space() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The functions whose ends are often not seen, so that probes can count them but not time them.
fn escaping(rank: &Rank) -> FunctionSet {
    let entries = rank.accounts.values().flat_map(|account| &account.entries);
    entries
        .filter(|(_, entry)| entry.seen.untimed > 1 && entry.seen.untimed > entry.seen.calls / 8)
        .map(|(&f, _)| f)
        .collect()
}

//! Carries out the budget's decisions for one probed process: sheds and restores its probes, runs
//! the sampler in their place, and tells the account which functions each source covers.
//!
//! Work that can block is returned as a task, for the caller to run on a worker.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use lockstep_abi::FunctionSet;
use lockstep_sys::clock::{kernel_monotonic_ns, monotonic_ns};

use super::rank::ObservedRank;
use crate::account::Coverage;
use crate::binary::mapping::Inode;
use crate::binary::{MpiGlobals, ProbePlan};
use crate::budget::{Budget, DEPTH_NS, FREE_CALLS, Governor, ProbeSelection};
use crate::discover::MappedMpi;
use crate::probe::{BpfPrograms, LinkKind, RankProbes, Relinked};
use crate::reading::{StackPlace, WindowReading};
use crate::sample::{Sampler, StackUnwinder, UnwindTables, sample_cost_ns};

/// The sampler's unwind tables are reloaded no more often than this.
const RELOAD_NS: u64 = 5_000_000_000;
/// While nothing is shed, a new window starts after this long, so that the window before the next
/// shedding describes the recent past.
const MAX_WINDOW_NS: u64 = DEPTH_NS / 5;

pub(crate) struct ProbeControl {
    pub probes: RankProbes,
    /// The MPI library's file, and its load bias in the process.
    library: Inode,
    bias: u64,
    /// The code from which only MPI itself makes calls. Empty if the library also holds other code.
    internal: Range<u64>,
    budget: Budget,
    /// `None` under [`Budget::Off`].
    governor: Option<Governor>,
    selection: ProbeSelection,
    /// The plans for all the functions that the process can call, selected or not.
    plans: Vec<Arc<ProbePlan>>,
    /// The functions that have probes whenever they are not shed.
    selected: FunctionSet,
    /// The functions that the process can call and that never get probes.
    unprobed: FunctionSet,
    ever_attached: FunctionSet,
    is_starting_sampler: bool,
    /// When the latest task to start the sampler began.
    sampler_started_at: u64,
}

impl ProbeControl {
    /// Takes a slot for the process. The first [`relink`](Self::relink) attaches its probes.
    pub fn start(
        pid: u32,
        mpi: MappedMpi,
        programs: &BpfPrograms,
        budget: Budget,
    ) -> io::Result<(Self, ObservedRank)> {
        let probes = RankProbes::new(programs, pid, mpi.file)?;
        let mut rank = ObservedRank::new(pid, probes.lease().clone());
        let mut control = Self {
            library: mpi.mapping.file,
            bias: mpi.bias,
            internal: if mpi.library.holds_only_mpi { mpi.mapping.addresses } else { 0..0 },
            budget,
            governor: match budget {
                Budget::Share(share) => Some(Governor::new(share, kernel_monotonic_ns())),
                Budget::Off => None,
            },
            selection: ProbeSelection::new(probes.link_kind() == LinkKind::Classic),
            probes,
            plans: Vec::new(),
            selected: FunctionSet::default(),
            unprobed: FunctionSet::default(),
            ever_attached: FunctionSet::default(),
            is_starting_sampler: false,
            sampler_started_at: 0,
        };
        control.probes.start_meter(DEPTH_NS, FREE_CALLS);
        control.update_price();
        control.set_globals(&mut rank, mpi.globals);
        control.add_functions(mpi.functions, mpi.plans, &mpi.callers);
        Ok((control, rank))
    }

    /// Whether `mpi` is the probed library at the same address. If not, the process has run `exec`.
    pub fn is_for(&self, mpi: &MappedMpi) -> bool {
        (self.library, self.bias) == (mpi.mapping.file, mpi.bias)
    }

    /// Takes in a later scan of the process, which has loaded more code.
    pub fn on_rescanned(&mut self, rank: &mut ObservedRank, mpi: MappedMpi) {
        // Open MPI 6 keeps its globals in a second library, which the first scan can have missed.
        if !self.probes.knows_abi() {
            self.set_globals(rank, mpi.globals);
        }
        self.add_functions(mpi.functions, mpi.plans, &mpi.callers);
    }

    fn set_globals(&self, rank: &mut ObservedRank, globals: MpiGlobals) {
        self.probes.set_globals(&globals);
        rank.resolver.probed = Some((Arc::clone(self.probes.lease()), globals));
    }

    /// Selects probes for the `functions` that the code in `callers` can call.
    fn add_functions(
        &mut self,
        functions: FunctionSet,
        plans: Vec<Arc<ProbePlan>>,
        callers: &[Range<u64>],
    ) {
        self.probes.set_callers(callers);
        let known = self.selected | self.unprobed;
        let callable = (known | functions).iter().count();
        for plan in plans.into_iter().filter(|plan| !known.contains(plan.function)) {
            let probes = plan.sites.len() + plan.return_sites.len();
            if self.selection.select(plan.function, probes, callable) {
                self.selected.insert(plan.function);
            }
            self.plans.push(plan);
        }
        let counted: FunctionSet =
            functions.iter().filter(|function| !function.kind().is_lifecycle()).collect();
        self.unprobed = (self.unprobed | counted) - self.selected;
    }

    /// The probes have reported that their token bucket is empty.
    pub fn on_overspent(&mut self, rank: &mut ObservedRank) {
        let (now, spent) = (rank.clock.read().now, self.probes.spending(self.selected));
        if !self.follow_parking(rank)
            && let Some(governor) = &mut self.governor
        {
            governor.on_overspent(now, &spent);
        }
        self.apply(rank);
        self.probes.rearm_alarm();
    }

    /// Reads the rank and runs its governor. `window_due` is true once a second.
    pub fn on_tick(&mut self, rank: &mut ObservedRank, window_due: bool) {
        let (now, spent) = (rank.advance(), self.probes.spending(self.selected));
        // Parking needs every probe, so it does not wait for the next regular window.
        let window_due = self.follow_parking(rank) || window_due;
        let in_step = self.is_in_step(rank);
        if rank.account.coverage.shed.is_empty()
            && now.saturating_sub(rank.account.window_opened()) >= MAX_WINDOW_NS
        {
            self.close_window(rank, now);
            self.open_window(rank, now);
        }
        // Hits keep adding debt while a link is being removed. Cap the debt, so that one slow
        // removal does not delay windows for long. Classic probes are always slow to remove, so
        // their debt is a real cost of each window and stays.
        if self.probes.link_kind() == LinkKind::Multi {
            self.probes.set_paid_until(self.probes.paid_until().min(now + DEPTH_NS / 2));
        }
        if let Some(governor) = &mut self.governor {
            governor.on_tick(now, &spent, self.probes.paid_until(), window_due, in_step);
        }
        self.apply(rank);
    }

    fn update_price(&self) {
        self.probes.set_price(self.governor.as_ref().map_or(0, Governor::price));
    }

    /// Gives a rank its larger budget while it can be parked, starting with a full bucket.
    /// Returns whether the budget has just been raised.
    fn follow_parking(&mut self, rank: &ObservedRank) -> bool {
        let Some(governor) = &mut self.governor else { return false };
        let is_raised = governor.set_parking(rank.clock.read().is_monitored);
        self.update_price();
        if is_raised {
            self.probes.set_paid_until(0);
        }
        is_raised
    }

    /// Whether no thread is still in a call that began while its probes were shed.
    fn is_in_step(&self, rank: &ObservedRank) -> bool {
        // The useful share is an average over the past, so it stays high for a thread that has just
        // hung in a call. The latest sample catches that case.
        self.probes.silent_threads().into_iter().all(|(index, tid)| {
            rank.last_sample(tid).is_none_or(|place| place == StackPlace::Program)
                && rank.account.useful_share(index) > 0.5
        })
    }

    /// Makes the probes and the account follow the governor. A function is muted before its probes
    /// are removed and until they are all back, so that no call is seen at only one of its ends.
    fn apply(&mut self, rank: &mut ObservedRank) {
        let (hot, shed) = self.governor.as_ref().map(|g| (g.hot(), g.shed())).unwrap_or_default();
        let (shed, unprobed) = (shed | (hot - self.probes.attached()), self.unprobed);
        let sampled = hot | unprobed | rank.account.often_untimed();
        let (before, coverage) = (rank.account.coverage, Coverage { sampled, shed, unprobed });
        rank.account.uncounted = rank.account.uncounted | unprobed;
        if coverage == before {
            return;
        }
        self.update_price();
        self.probes.set_remembers_requests(!(shed | unprobed).hides_reused_requests());
        self.probes.set_muted(shed | before.shed);
        self.probes.set_internal(if shed.is_empty() { &(0..0) } else { &self.internal });

        let now = rank.advance();
        self.probes.stop_timers(before.shed - shed, now);
        if before.shed.is_empty() && !shed.is_empty() {
            self.close_window(rank, now);
        } else if !before.shed.is_empty() && shed.is_empty() {
            self.open_window(rank, now);
            self.probes.warm_up();
        }
        self.probes.set_muted(shed);
        if sampled.is_empty() {
            rank.settle();
            rank.sampler = None;
        }
        rank.account.coverage = coverage;
    }

    fn open_window(&self, rank: &mut ObservedRank, now: u64) {
        self.probes.mark_window();
        rank.account.open_window(now, self.read_window(rank));
    }

    fn close_window(&self, rank: &mut ObservedRank, now: u64) {
        rank.account.close_window(now, self.read_window(rank), self.probes.hit_ns());
    }

    fn read_window(&self, rank: &ObservedRank) -> BTreeMap<u32, WindowReading> {
        let with_queue = |(index, tid, probes)| {
            let queued_ns = rank.sampler.as_ref().map_or(0, |sampler| sampler.queued_ns(tid));
            (index, WindowReading { probes, queued_ns })
        };
        self.probes.read_threads(self.selected).into_iter().map(with_queue).collect()
    }

    /// A task that attaches and removes probes as the governor wants, if any must change.
    pub fn relink(
        &mut self,
        rank: &ObservedRank,
    ) -> Option<impl FnOnce() -> Relinked + Send + use<>> {
        let shed = self.governor.as_ref().map(Governor::shed).unwrap_or_default();
        let wanted =
            if rank.has_finished() { FunctionSet::default() } else { self.selected - shed };
        self.probes.relink(wanted, &self.plans)
    }

    pub fn on_relinked(&mut self, rank: &mut ObservedRank, relinked: Relinked) {
        let had_started = relinked.had_started;
        self.probes.on_relinked(relinked);
        let attached = self.probes.attached();
        if had_started {
            rank.account.attached_late |= self.ever_attached.is_empty();
            rank.account.uncounted = rank.account.uncounted | (attached - self.ever_attached);
        }
        self.ever_attached = self.ever_attached | attached;
        rank.functions = self.ever_attached;
        self.apply(rank);
    }

    /// A task that starts the sampler, or restarts it with fresh unwind tables, if that is needed.
    pub fn start_sampler(
        &mut self,
        rank: &ObservedRank,
        tables: &Arc<UnwindTables>,
    ) -> Option<impl FnOnce() -> io::Result<Sampler> + Send + use<>> {
        let now = monotonic_ns();
        let is_needed = rank.is_running() && !rank.account.coverage.sampled.is_empty();
        let may_reload = now - self.sampler_started_at >= RELOAD_NS;
        let is_due = rank.sampler.as_ref().is_none_or(|it| it.has_stale_tables() && may_reload);
        if !is_needed || !is_due || self.is_starting_sampler {
            return None;
        }
        (self.is_starting_sampler, self.sampler_started_at) = (true, now);
        let mut tids = Vec::new();
        rank.counters().each_thread(|thread| tids.extend(thread.tid));
        let (pid, bias, internal) = (rank.pid, self.bias, self.internal.clone());
        let (budget, plans, tables) = (self.budget, self.plans.clone(), Arc::clone(tables));
        Some(move || {
            let unwinder = StackUnwinder::load(pid, &plans, bias, internal, &tables);
            Sampler::start(pid, &tids, budget.sample_period_ns(sample_cost_ns()?), unwinder)
        })
    }

    pub fn on_sampler_started(&mut self, rank: &mut ObservedRank, sampler: Sampler) {
        self.is_starting_sampler = false;
        rank.advance();
        rank.sampler = (!rank.account.coverage.sampled.is_empty()).then_some(sampler);
    }
}

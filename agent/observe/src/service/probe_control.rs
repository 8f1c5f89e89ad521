//! Carries out the budget's decisions for one probed process: says which probes it wants, and tells
//! the account which functions each source covers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use lockstep_abi::FunctionSet;
use lockstep_model::WithoutProbes;
use lockstep_sys::clock::{kernel_monotonic_ns, realtime_ns};

use super::message::LibraryKey;
use super::probe_windows::WindowRunner;
use super::rank::ObservedRank;
use super::sampling::{RankSampling, mpi_code};
use crate::account::Coverage;
use crate::binary::{MpiGlobals, ProbePlan};
use crate::budget::{
    Budget, COLD_FACTOR, DEPTH_NS, FREE_CALLS, Governor, HitSlowdown, HotProbes, ProbeDemand,
    ProbeSelection, TRIAL_SAVINGS_NS,
};
use crate::discover::MappedMpi;
use crate::probe::{BpfPrograms, LinkKind, LinkSites, RankProbes, Relinked};
use crate::reading::StackPlace;

/// What the links that a library's ranks share hold for them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SharedProbes {
    /// The functions that have probes and will keep them.
    pub attached: FunctionSet,
    /// The functions that are to have probes.
    pub planned: FunctionSet,
    /// When probes were last added, on the kernel's `CLOCK_MONOTONIC`.
    pub attached_at: u64,
}

pub(crate) struct ProbeControl {
    pub probes: RankProbes,
    pub library: LibraryKey,
    pub file: Arc<File>,
    /// The plans for all the functions that the process can call, selected or not.
    pub plans: Vec<Arc<ProbePlan>>,
    /// The functions that samples have found, and that a scan has been asked to plan.
    pub sought: FunctionSet,
    /// Whether a debugger or another tracer is attached to the process.
    pub is_traced: bool,
    /// The code from which only MPI itself makes calls. Empty if the library also holds other code.
    internal: Range<u64>,
    /// `None` under [`Budget::Off`].
    governor: Option<Governor>,
    windows: WindowRunner,
    selection: ProbeSelection,
    shared: SharedProbes,
    shared_sites: Vec<Arc<LinkSites>>,
    /// The functions whose hits record nothing.
    muted: FunctionSet,
    /// The functions of which a call can have begun with no probe.
    unseen: FunctionSet,
    /// Whether the process must have no probes, because of a debugger.
    is_paused: bool,
    /// The functions that have probes whenever they are not shed.
    selected: FunctionSet,
    /// The functions that the process can call and that never get probes.
    unprobed: FunctionSet,
    /// The functions with probes in their callers, which only this process's links can hold.
    with_return_sites: FunctionSet,
    ever_attached: FunctionSet,
    /// How many times its calibrated cost a hit is charged, and the spending when that was set.
    slowdown: (f64, u64),
}

impl ProbeControl {
    /// Takes a slot for the process. The first [`relink`](Self::relink) attaches its probes.
    pub fn start(
        pid: u32,
        mpi: &MappedMpi,
        programs: &BpfPrograms,
        budget: Budget,
    ) -> io::Result<(Self, ObservedRank)> {
        let probes = RankProbes::new(programs, pid, Arc::clone(&mpi.file), &mpi.mapping)?;
        let mut rank = ObservedRank::new(pid, probes.lease().clone());
        rank.sampling = RankSampling::new(Some(mpi_code(mpi)));
        rank.functions = FunctionSet::default();
        let mut control = Self {
            library: (mpi.mapping.file.1, mpi.library.version),
            file: Arc::clone(&mpi.file),
            plans: Vec::new(),
            sought: FunctionSet::default(),
            internal: if mpi.library.holds_only_mpi { mpi.mapping.addresses.clone() } else { 0..0 },
            governor: match budget {
                Budget::Share(share) => Some(Governor::new(share, kernel_monotonic_ns())),
                Budget::Off => None,
            },
            windows: WindowRunner::default(),
            selection: ProbeSelection::new(programs.linker.kind == LinkKind::Classic),
            probes,
            shared: SharedProbes::default(),
            shared_sites: Vec::new(),
            muted: FunctionSet::default(),
            unseen: FunctionSet::default(),
            is_traced: false,
            is_paused: false,
            selected: FunctionSet::default(),
            unprobed: FunctionSet::default(),
            with_return_sites: FunctionSet::default(),
            ever_attached: FunctionSet::default(),
            slowdown: (1.0, 0),
        };
        control.probes.start_meter(DEPTH_NS, FREE_CALLS);
        control.set_globals(&mut rank, mpi.globals.clone());
        control.add_functions(&mut rank, mpi);
        control.apply(&mut rank);
        control.probes.register()?;
        Ok((control, rank))
    }

    /// Takes in a later scan of the process, which has loaded more code.
    pub fn on_rescanned(&mut self, rank: &mut ObservedRank, mpi: &MappedMpi) {
        // Open MPI 6 keeps its globals in a second library, which the first scan can have missed.
        if !self.probes.knows_abi() {
            self.set_globals(rank, mpi.globals.clone());
        }
        self.add_functions(rank, mpi);
        self.apply(rank);
    }

    fn set_globals(&self, rank: &mut ObservedRank, globals: MpiGlobals) {
        self.probes.set_globals(&globals);
        rank.resolver.probed = Some((Arc::clone(self.probes.lease()), globals));
    }

    /// Selects probes for the functions that the process can call.
    fn add_functions(&mut self, rank: &mut ObservedRank, mpi: &MappedMpi) {
        self.probes.set_callers(&mpi.callers);
        let known = self.selected | self.unprobed;
        let callable = (known | mpi.functions).iter().count();
        for plan in mpi.plans.iter().filter(|plan| !known.contains(plan.function)) {
            let probes = plan.sites.len() + plan.return_sites.len();
            if self.selection.select(plan.function, probes, callable) {
                self.selected.insert(plan.function);
            }
            if !plan.return_sites.is_empty() {
                self.with_return_sites.insert(plan.function);
            }
            self.plans.push(Arc::clone(plan));
        }
        self.unprobed = (self.unprobed | counted(mpi.functions)) - self.selected;
        self.note_attached(rank, kernel_monotonic_ns());
    }

    /// How many probes the process has when none is shed.
    pub fn probe_count(&self) -> usize {
        let selected = self.plans.iter().filter(|plan| self.selected.contains(plan.function));
        selected.map(|plan| plan.sites.len() + plan.return_sites.len()).sum()
    }

    /// The probes have reported that their token bucket is empty.
    pub fn on_overspent(&mut self, rank: &mut ObservedRank) {
        if self.windows.is_open() {
            self.close_window(rank);
        } else if !self.follow_parking(rank)
            && let in_step = self.is_in_step(rank)
            && let Some(governor) = &mut self.governor
        {
            let (now, before) = (rank.clock.read().now, governor.shed());
            governor.on_overspent(now, &self.probes.spending(self.selected), in_step);
            if governor.shed() != before || governor.spares_polls() {
                self.probes.set_paid_until(now.saturating_sub(TRIAL_SAVINGS_NS));
            }
        }
        self.apply(rank);
        self.probes.rearm_alarm();
    }

    /// Breakpoints that should be out are being hit. Another observer's links can put them back.
    pub fn on_muted_hits(&mut self, rank: &mut ObservedRank) {
        self.probes.breakpoints.invalidate();
        self.apply(rank);
    }

    /// Some rank has become one that can be parked, or is so no longer.
    pub fn on_parking_changed(&mut self, rank: &mut ObservedRank) {
        self.follow_parking(rank);
        self.apply(rank);
    }

    /// Reads the rank and runs its governor.
    pub fn on_tick(&mut self, rank: &mut ObservedRank) {
        let (now, spent) = (rank.advance(), self.probes.spending(self.selected));
        self.follow_parking(rank);
        let in_step = self.is_in_step(rank);
        if let Some(governor) = &mut self.governor {
            governor.on_tick(now, &spent, in_step);
        }
        self.apply(rank);
    }

    /// When a window is next to open or close, in nanoseconds since the epoch.
    pub fn deadline(&self) -> Option<u64> {
        self.windows.deadline(self.governor.as_ref().filter(|_| !self.is_paused)?)
    }

    /// `shedding` of the node's ranks have windows.
    pub fn on_deadline(&mut self, rank: &mut ObservedRank, now: u64, shedding: usize) {
        self.windows.ranks = shedding;
        Arc::clone(&self.probes.links.target).charged(|| {
            match self.governor.as_mut().filter(|it| it.hot_probes() == HotProbes::Shed) {
                Some(governor) => {
                    let is_idle = rank.clock.read().is_frozen || !rank.is_running();
                    self.windows.request(governor, &self.probes, now, is_idle);
                }
                None => self.close_window(rank),
            }
            self.apply(rank);
        });
    }

    fn close_window(&mut self, rank: &mut ObservedRank) {
        if let Some(governor) = &mut self.governor {
            self.windows.close(governor, &self.probes, rank);
        }
    }

    /// Adds the cost of the hits since the last call to the job's evidence, and charges what that
    /// shows from now on.
    pub fn measure_hits(&mut self, rank: &mut ObservedRank, job: &mut HitSlowdown) {
        let spent_ns: u64 = self.probes.spending(self.selected).values().sum();
        let (factor, before_ns) = self.slowdown;
        let trapped_ns = std::mem::take(&mut rank.trapped_ns);
        let sampler = rank.sampler().filter(|it| !it.samples_on_request());
        if let Some(sampler) = sampler {
            let calibrated_ns = (spent_ns.saturating_sub(before_ns) as f64 / factor) as u64;
            job.add(calibrated_ns, trapped_ns, sampler.rate().period_ns);
        }
        let is_cold = rank.sampler().is_some_and(|it| it.samples_on_request() || it.samples_cpus());
        let factor = if is_cold { job.factor().max(COLD_FACTOR) } else { job.factor() };
        self.slowdown = (factor, spent_ns);
        self.probes.set_slowdown(factor);
    }

    /// Gives a rank its larger budget while it can be parked.
    /// Returns whether the budget has just been raised.
    fn follow_parking(&mut self, rank: &ObservedRank) -> bool {
        let Some(governor) = &mut self.governor else { return false };
        let clock = rank.clock.read();
        let is_raised =
            governor.set_parking(clock.parking, clock.now, &self.probes.spending(self.selected));
        if is_raised {
            self.probes.set_price(governor.price());
            self.probes.set_paid_until(clock.now.saturating_sub(2 * TRIAL_SAVINGS_NS));
        }
        is_raised
    }

    /// Whether the hot functions have their probes, and no thread is still in a call that began
    /// without them.
    fn is_in_step(&self, rank: &ObservedRank) -> bool {
        let Some(governor) = self.governor.as_ref().filter(|it| !it.hot().is_empty()) else {
            return true;
        };
        let HotProbes::Trial(since) = governor.hot_probes() else { return false };
        // The useful share is an average over the past, so it stays high for a thread that has just
        // hung in a call. The latest sample catches that case.
        let is_outside = |index, tid| {
            rank.last_sample(tid).is_none_or(|place| place == StackPlace::Program)
                && rank.account.useful_share(index) > 0.5
        };
        let threads = self.probes.read_threads(FunctionSet::default());
        (governor.hot() - self.armed()).is_empty()
            && threads
                .iter()
                .all(|(index, tid, it)| it.last_hit() >= since || is_outside(*index, *tid))
    }

    pub fn has_had_probes(&self) -> bool {
        !self.ever_attached.is_empty() || self.probes.links.is_busy()
    }

    /// Removes all probes for a debugger's sake, or lets them come back.
    pub fn set_paused(&mut self, rank: &mut ObservedRank, is_paused: bool) {
        if std::mem::replace(&mut self.is_paused, is_paused) == is_paused {
            return;
        }
        if is_paused && !rank.has_finished() {
            rank.account.without_probes.get_or_insert(WithoutProbes::Debugger);
            rank.is_unprobed = true;
        }
        self.note_attached(rank, kernel_monotonic_ns());
        self.apply(rank);
    }

    /// The watchdog has removed the probes, at some time since the last reading.
    pub fn on_strike(&mut self, rank: &mut ObservedRank) {
        self.shared.attached = self.shared.attached - counted(self.shared.attached);
        if rank.has_started() {
            rank.account.without_probes.get_or_insert(WithoutProbes::AgentStopped);
            let lost = counted(self.selected);
            rank.account.uncounted = rank.account.uncounted | lost;
            rank.account.coverage.sampled = rank.account.coverage.sampled | lost;
        }
        self.apply(rank);
        self.probes.rearm_alarm();
    }

    fn attached(&self) -> FunctionSet {
        let attached = (self.probes.links.attached() | self.shared.attached) & self.selected;
        if self.is_paused { FunctionSet::default() } else { attached }
    }

    /// The functions whose probes are attached, and have all their breakpoints.
    fn armed(&self) -> FunctionSet {
        self.attached() - self.probes.breakpoints.out()
    }

    /// The functions that can be shed by taking out their breakpoints, and so keep their links.
    fn switchable(&self) -> FunctionSet {
        let works = self.probes.breakpoints.works();
        if works { self.selected - self.with_return_sites } else { FunctionSet::default() }
    }

    fn hot_and_shed(&self) -> (FunctionSet, FunctionSet) {
        self.governor.as_ref().map(|it| (it.hot(), it.shed())).unwrap_or_default()
    }

    fn switch_breakpoints(&mut self, shed: FunctionSet) {
        if self.is_paused {
            return;
        }
        let (shed, selected) = (shed & self.switchable(), self.selected);
        let plans = self.plans.iter().map(Arc::as_ref).filter(|it| selected.contains(it.function));
        let links = self.probes.links.sites().iter().chain(&self.shared_sites).map(Arc::as_ref);
        self.probes.breakpoints.set(shed, plans, links);
    }

    /// Marks the functions of which a call has been left out, and returns them.
    pub fn note_doubted(&self, rank: &mut ObservedRank) -> FunctionSet {
        let doubted = self.probes.doubted(self.selected);
        rank.account.uncounted = rank.account.uncounted | doubted;
        doubted
    }

    /// Makes the probes and the account follow the governor. A function is muted before its probes
    /// are removed and until they are all back, so that no call is seen at only one of its ends.
    fn apply(&mut self, rank: &mut ObservedRank) {
        if rank.has_finished() {
            return;
        }
        let (hot, shed) = self.hot_and_shed();
        self.set_unseen(hot | self.unseen);
        self.probes.mute_too(shed);
        self.switch_breakpoints(shed);
        let absent = counted(self.selected) - self.armed();
        // Functions that have lost their probes, or have been found by samples and have none yet.
        let lost = match self.is_paused {
            true => absent,
            false => ((absent & self.ever_attached) - hot) | (rank.found - self.attached()),
        };
        let (silent, unprobed) = ((shed | (hot & absent)) - lost, self.unprobed | lost);
        if self.windows.is_open() && !(hot & (silent | lost)).is_empty() {
            self.close_window(rank);
        }
        // A window is too short to be worth two readings, so the account takes it for shed time.
        let is_window =
            self.governor.as_ref().is_some_and(|it| it.hot_probes() == HotProbes::Window);
        let sampled = hot | unprobed | rank.account.often_untimed() | self.note_doubted(rank);
        let shed = if is_window { hot - lost } else { silent };
        self.probes.set_price(self.governor.as_ref().map_or(0, Governor::price));
        let muted = silent | (unprobed & self.selected);
        self.set_unseen(hot | unprobed);
        self.probes.mute_too(muted);
        self.set_coverage(rank, Coverage { sampled, shed, unprobed });
        let unmuted = std::mem::replace(&mut self.muted, muted) - muted;
        self.probes.stop_timers(unmuted, rank.clock.read().now);
        if let Some(governor) = &self.governor {
            let has_probes = (hot & muted).is_empty();
            self.windows.follow(governor, &self.probes, rank, has_probes, realtime_ns());
        }
        // A shared link can hold functions that only another program imports.
        let others = (self.shared.attached | self.shared.planned) - self.selected;
        self.probes.set_muted(muted | others);
    }

    /// Tells the probes which calls can be in progress unseen, so that none inside them is counted.
    fn set_unseen(&mut self, unseen: FunctionSet) {
        let before = std::mem::replace(&mut self.unseen, unseen);
        if before != unseen {
            self.probes.set_hides_nesting(unseen.can_nest_calls());
        }
        if before.is_empty() != unseen.is_empty() {
            self.probes.set_internal(if unseen.is_empty() { &(0..0) } else { &self.internal });
        }
    }

    /// Closes the account's current interval if the sources now cover other functions.
    fn set_coverage(&self, rank: &mut ObservedRank, coverage: Coverage) {
        let before = rank.account.coverage;
        let missed = coverage.unprobed | before.unprobed;
        let missed = if rank.is_running() { missed } else { self.unprobed };
        rank.account.uncounted = rank.account.uncounted | missed;
        if coverage == before {
            return;
        }
        let uncounted = coverage.shed | coverage.unprobed;
        self.probes.set_remembers_requests(!uncounted.hides_reused_requests());
        rank.advance();
        if coverage.sampled.is_empty() {
            rank.settle();
        }
        rank.account.coverage = coverage;
    }

    /// The functions that should have links now.
    fn wanted(&self, rank: &ObservedRank) -> FunctionSet {
        let (_, shed) = self.hot_and_shed();
        if rank.has_finished() || self.is_paused {
            FunctionSet::default()
        } else {
            self.selected - (shed - self.switchable())
        }
    }

    pub fn demand(&self, rank: &ObservedRank) -> ProbeDemand {
        if rank.has_finished() {
            return ProbeDemand::default();
        }
        let (hot, _) = self.hot_and_shed();
        let refused = (hot - self.switchable()) | self.with_return_sites | self.unprobed;
        ProbeDemand { wanted: self.wanted(rank) - refused, refused }
    }

    /// Whether the process's own links hold all that it wants of these functions.
    pub fn can_do_without(&self, rank: &ObservedRank, functions: FunctionSet) -> bool {
        ((self.wanted(rank) & functions) - self.probes.links.kept()).is_empty()
    }

    pub(super) fn set_shared(
        &mut self,
        rank: &mut ObservedRank,
        shared: SharedProbes,
        sites: &[Arc<LinkSites>],
    ) {
        if std::mem::replace(&mut self.shared, shared) != shared {
            self.shared_sites = sites.to_vec();
            self.probes.breakpoints.invalidate();
            self.note_attached(rank, shared.attached_at);
            self.apply(rank);
        }
    }

    /// A task that changes the process's own links, if they must change. They keep a function until
    /// the shared link has it.
    pub fn relink(
        &mut self,
        rank: &ObservedRank,
    ) -> Option<impl FnOnce() -> Relinked + Send + use<>> {
        let SharedProbes { attached, planned, .. } = self.shared;
        let taken_over = planned - (self.probes.links.attached() - attached);
        self.probes.links.relink(self.wanted(rank) - taken_over, &mut self.plans.iter())
    }

    pub fn on_relinked(&mut self, rank: &mut ObservedRank, relinked: Relinked) {
        let at = relinked.at;
        self.probes.links.on_relinked(relinked);
        self.probes.breakpoints.invalidate();
        self.note_attached(rank, at);
        self.apply(rank);
    }

    /// Marks the functions whose first probes came `at` a time when the rank had already started.
    fn note_attached(&mut self, rank: &mut ObservedRank, at: u64) {
        let attached = self.attached();
        let (new, started_at) = (attached - self.ever_attached, rank.block().started_at.get());
        if !new.is_empty() && started_at != 0 && started_at < at {
            rank.account.attached_late |= self.ever_attached.is_empty() && !rank.is_unprobed;
            rank.account.uncounted = rank.account.uncounted | counted(new);
        }
        self.ever_attached = self.ever_attached | attached;
        rank.functions = self.ever_attached;
        rank.is_unprobed &= attached.is_empty();
    }
}

/// Those of the functions whose calls are counted.
fn counted(functions: FunctionSet) -> FunctionSet {
    functions.iter().filter(|function| !function.kind().is_lifecycle()).collect()
}

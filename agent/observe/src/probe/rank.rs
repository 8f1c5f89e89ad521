//! The probes of one process: its links, and the controls and counters in its BPF slots.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lockstep_abi::probe::{RankSlot, ThreadSlot};
use lockstep_abi::{Addressee, Function, FunctionSet, MpiAbi, Word};

use super::links::{LinkKind, LinkTarget, Linker, ProbeLink};
use super::programs::BpfPrograms;
use super::slots::{RankLease, ThreadLease};
use crate::binary::{MpiGlobals, ProbePlan};
use crate::reading::{ProbeReading, Spending};

/// How many gaps between calls go unmeasured at the start of a window, while the caches are cold
/// and the observer may still be running on the rank's core.
const WARM_UP_GAPS: u64 = 16;
/// The least number of hits between two alarms. Without it, the functions that keep their probes
/// would wake the observer at every call until the debt is paid off.
const QUIET_HITS: u64 = 200;

/// The result of a task from [`RankProbes::relink`].
pub(crate) struct Relinked {
    links: Vec<ProbeLink>,
    /// Links that have been replaced. Dropping a link blocks, so that is left to a worker.
    pub stale: Vec<ProbeLink>,
    pub failure: Option<io::Error>,
    /// Whether `MPI_Init` had returned by the time the probes were in place.
    pub had_started: bool,
}

pub(crate) struct RankProbes {
    linker: Arc<Linker>,
    target: Arc<LinkTarget>,
    /// `None` while a task from [`relink`](Self::relink) holds the links.
    links: Option<Vec<ProbeLink>>,
    attached: FunctionSet,
}

impl RankProbes {
    /// Takes a slot for the process, whose MPI library is `file`. Attaches nothing yet.
    pub fn new(programs: &BpfPrograms, pid: u32, file: File) -> io::Result<Self> {
        let lease = programs.lease()?;
        lease.slot.meter.hit_ns[0].set(programs.costs.emulated);
        lease.slot.meter.hit_ns[1].set(programs.costs.stepped);
        lease.slot.request_space.set(new_request_space());
        Ok(Self {
            linker: Arc::clone(&programs.linker),
            target: Arc::new(LinkTarget::new(pid, file, lease)),
            links: Some(Vec::new()),
            attached: FunctionSet::default(),
        })
    }

    pub fn lease(&self) -> &Arc<RankLease> {
        &self.target.lease
    }

    fn slot(&self) -> &RankSlot {
        &self.target.lease.slot
    }

    pub fn link_kind(&self) -> LinkKind {
        self.linker.kind
    }

    /// The functions that have probes now.
    pub fn attached(&self) -> FunctionSet {
        self.attached
    }

    /// A task that attaches and removes probes until only the `wanted` functions have them.
    /// `None` if that is already so, or if an earlier task has not returned yet.
    pub fn relink(
        &mut self,
        wanted: FunctionSet,
        plans: &[Arc<ProbePlan>],
    ) -> Option<impl FnOnce() -> Relinked + Send + use<>> {
        let mut links = self.links.take_if(|_| wanted != self.attached)?;
        let plans: Vec<_> =
            plans.iter().filter(|plan| wanted.contains(plan.function)).cloned().collect();
        let (linker, target) = (Arc::clone(&self.linker), Arc::clone(&self.target));
        Some(move || {
            let (stale, failure) = match linker.relink(&target, &mut links, &plans) {
                Ok(stale) => (stale, None),
                Err(error) => (std::mem::take(&mut links), Some(error)),
            };
            let had_started = target.lease.slot.block.started_at.get() != 0;
            Relinked { links, stale, failure, had_started }
        })
    }

    pub fn on_relinked(&mut self, relinked: Relinked) {
        self.attached =
            relinked.links.iter().fold(FunctionSet::default(), |all, link| all | link.functions);
        self.links = Some(relinked.links);
    }

    /// Gives up the links for good, so that the caller can drop them on a worker.
    pub fn take_links(&mut self) -> Vec<ProbeLink> {
        self.links.take().unwrap_or_default()
    }

    /// Whether the probes have been told which MPI ABI the library has.
    pub fn knows_abi(&self) -> bool {
        MpiAbi::from_word(self.slot().abi.get()) != MpiAbi::Unknown
    }

    /// Tells the probes how to read the library's arguments.
    pub fn set_globals(&self, globals: &MpiGlobals) {
        let slot = self.slot();
        let set = |words: [&Word; 2], values: Option<[u64; 2]>| {
            for (word, value) in words.into_iter().zip(values.unwrap_or_default()) {
                word.set(value);
            }
        };
        set([&slot.layout.world, &slot.layout.own], globals.abi.predefined_communicators());
        set(slot.predefined_at.each_ref(), globals.predefined_at);
        set([&slot.datatypes.direct_at, &slot.datatypes.stride], globals.datatypes.map(Into::into));
        slot.abi.set(globals.abi.to_word());
    }

    /// Tells the probes which code the program's own MPI calls come from.
    pub fn set_callers(&self, callers: &[Range<u64>]) {
        for (span, caller) in self.slot().callers.iter().zip(callers) {
            span.set(caller);
        }
    }

    /// Tells the probes to ignore calls from this code: MPI makes them inside calls that are shed.
    pub fn set_internal(&self, code: &Range<u64>) {
        self.slot().internal.set(code);
    }

    /// Makes the probes of these functions, and no others, record nothing.
    pub fn set_muted(&self, functions: FunctionSet) {
        for (word, bits) in self.slot().muted.iter().zip(functions.words()) {
            word.set(bits);
        }
    }

    /// Whether the probes remember the sizes of persistent requests. Turning it off forgets them all.
    pub fn set_remembers_requests(&self, remembers: bool) {
        let space = &self.slot().request_space;
        if !remembers {
            space.set(0);
        } else if space.get() == 0 {
            space.set(new_request_space());
        }
    }

    /// Stops every thread's timers for these functions. A call that was in progress when its probes
    /// were removed has no recorded end, and its timer would otherwise run forever.
    pub fn stop_timers(&self, functions: FunctionSet, now: u64) {
        for thread in self.lease().threads.lock().iter() {
            for function in functions.iter() {
                thread.slot.block.tallies[function.index()].time.stop(now);
            }
        }
    }

    /// Sets up the token bucket. See [`ProbeMeter`](lockstep_abi::probe::ProbeMeter) for the terms.
    pub fn start_meter(&self, depth_ns: u64, free_calls: u64) {
        self.slot().meter.depth_ns.set(depth_ns);
        self.slot().meter.allowance.set(free_calls + 1);
    }

    /// Sets the running time that pays for one nanosecond of hits. Zero turns the meter off.
    pub fn set_price(&self, price: u64) {
        self.slot().meter.price.set(price);
    }

    /// The time on the rank's clock up to which hits have used the budget.
    pub fn paid_until(&self) -> u64 {
        self.slot().meter.paid_until.get()
    }

    pub fn set_paid_until(&self, time: u64) {
        self.slot().meter.paid_until.set(time);
    }

    /// Lets the probes report again that the bucket is empty, after [`QUIET_HITS`] more hits.
    pub fn rearm_alarm(&self) {
        self.slot().meter.quiet_hits.set(QUIET_HITS);
        self.slot().meter.alarmed.set(0);
    }

    /// The calibrated cost of the cheapest hit.
    pub fn hit_ns(&self) -> u64 {
        self.slot().meter.cost(false)
    }

    pub fn spending(&self, functions: FunctionSet) -> Spending {
        let spent = |it: Function| (it, self.slot().meter.spent_ns[it.index()].get());
        functions.iter().map(spent).filter(|&(_, cost)| cost > 0).collect()
    }

    /// Makes every thread record the time of its next call, as [`ProbeReading::resumed_at`].
    pub fn mark_window(&self) {
        for thread in self.lease().threads.lock().iter() {
            thread.slot.resumed_at.set(0);
        }
    }

    /// Leaves the next [`WARM_UP_GAPS`] gaps between calls unmeasured.
    pub fn warm_up(&self) {
        self.slot().warm_up.set(WARM_UP_GAPS);
    }

    /// The index and id of each thread that has begun no call since the window was marked.
    pub fn silent_threads(&self) -> Vec<(u32, u32)> {
        let threads = self.lease().threads.lock();
        let silent = threads.iter().filter(|thread| thread.slot.resumed_at.get() == 0);
        silent.map(|thread| (thread.index, thread.tid)).collect()
    }

    /// Each thread's index, id and totals for these functions.
    pub fn read_threads(&self, functions: FunctionSet) -> Vec<(u32, u32, ProbeReading)> {
        let read = |thread: &ThreadLease| (thread.index, thread.tid, read(&thread.slot, functions));
        self.lease().threads.lock().iter().map(read).collect()
    }

    /// Removes a thread that has exited. Its slot is freed when the result is dropped.
    pub fn take_thread(&self, index: u32, tid: u32) -> Option<ThreadLease> {
        self.lease().threads.lock().extract_if(.., |it| (it.index, it.tid) == (index, tid)).next()
    }
}

fn read(slot: &ThreadSlot, functions: FunctionSet) -> ProbeReading {
    let tallies = functions.iter().map(|it| (it, &slot.block.tallies[it.index()]));
    let rows = slot.block.messages.rows();
    ProbeReading {
        calls: tallies.map(|(it, tally)| (it, [tally.calls.get(), tally.bytes.get()])).collect(),
        messages: rows.map(|row| (Addressee::from_key(row.key), [row.count, row.sum])).collect(),
        gaps: slot.gaps.iter().map(|bucket| bucket.each_ref().map(Word::get)).collect(),
        gap_cost_ns: slot.gap_cost_ns.get(),
        resumed_at: slot.resumed_at.get(),
    }
}

/// A value for [`RankSlot::request_space`] that no rank has had.
fn new_request_space() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

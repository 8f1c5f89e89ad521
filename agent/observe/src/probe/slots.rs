//! Allocates the slots of the BPF maps to ranks and threads, and zeroes each slot when it is
//! returned.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use aya::maps::{HashMap, MapData, Queue};
use lockstep_abi::Function;
use lockstep_abi::probe::{ProbeEvent, RankSlot, ThreadSlot};
use lockstep_abi::{RankBlock, SpanRing};
use lockstep_model::Route;
use lockstep_sys::clock::kernel_monotonic_ns;
use parking_lot::Mutex;

use super::wakeup::WakeupRing;
use crate::counters::{CallCounters, Shared, ThreadCounters, Wakeup};
use crate::reading::RecordingCost;

pub(super) struct SlotPool {
    ranks: MapData,
    threads: MapData,
    /// A ring of recent calls for each thread, if calls are traced.
    spans: Option<MapData>,
    /// Reused oldest first, so that a late event about a slot's last owner never reaches its next
    /// owner.
    free_ranks: Mutex<VecDeque<u32>>,
    free_threads: Mutex<Queue<MapData, u32>>,
    thread_by_tid: Mutex<HashMap<MapData, u32, u32>>,
    rank_by_pid: Mutex<HashMap<MapData, u32, u32>>,
    leases: Mutex<BTreeMap<u32, Weak<RankLease>>>,
    wakeups: Arc<WakeupRing>,
}

impl SlotPool {
    pub fn new(
        (ranks, rank_count): (MapData, u32),
        (threads, thread_count): (MapData, u32),
        spans: Option<MapData>,
        mut free_threads: Queue<MapData, u32>,
        [thread_by_tid, rank_by_pid]: [HashMap<MapData, u32, u32>; 2],
        wakeups: WakeupRing,
    ) -> io::Result<Arc<Self>> {
        for index in 0..thread_count {
            free_threads.push(index, 0).map_err(io::Error::other)?;
        }
        Ok(Arc::new(Self {
            ranks,
            threads,
            spans,
            free_ranks: Mutex::new((0..rank_count).collect()),
            free_threads: Mutex::new(free_threads),
            thread_by_tid: Mutex::new(thread_by_tid),
            rank_by_pid: Mutex::new(rank_by_pid),
            leases: Mutex::default(),
            wakeups: Arc::new(wakeups),
        }))
    }

    pub fn lease(self: &Arc<Self>) -> io::Result<Arc<RankLease>> {
        let mut free = self.free_ranks.lock();
        let &index = free.front().ok_or(io::Error::other("every slot for a rank is in use"))?;
        let slot = Shared::map(self.ranks.fd().as_fd(), index)?;
        free.pop_front();
        let (threads, adopted) = Default::default();
        let lease = Arc::new(RankLease { index, slot, threads, adopted, slots: Arc::clone(self) });
        self.leases.lock().insert(index, Arc::downgrade(&lease));
        Ok(lease)
    }

    /// Adds a slot that a thread has taken to its rank's lease, or frees the slot if the rank is
    /// gone.
    pub fn adopt_thread(self: &Arc<Self>, event: &ProbeEvent) -> io::Result<()> {
        let slot = Shared::map(self.threads.fd().as_fd(), event.thread)?;
        let spans = self.spans.as_ref().map(|spans| Shared::map(spans.fd().as_fd(), event.thread));
        let (index, tid, spans) = (event.thread, event.tid, spans.transpose()?);
        let thread = ThreadLease { index, tid, slot, spans, slots: Arc::clone(self) };
        let rank = self.leases.lock().get(&event.rank).and_then(Weak::upgrade);
        if let Some(rank) = rank {
            rank.threads.lock().push(thread);
            rank.adopted.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

/// A rank's slot. Its links hold the lease too, so the slot is never reused while a probe can still
/// write to it.
pub(crate) struct RankLease {
    pub index: u32,
    pub slot: Shared<RankSlot>,
    pub threads: Mutex<Vec<ThreadLease>>,
    /// How many threads have ever been in `threads`.
    adopted: AtomicU64,
    slots: Arc<SlotPool>,
}

impl RankLease {
    pub(super) fn register(&self, pid: u32) -> io::Result<()> {
        self.slots.rank_by_pid.lock().insert(pid, self.index, 0).map_err(io::Error::other)
    }

    pub(super) fn unregister(&self, pid: u32) {
        // The removal fails only if the process was never registered.
        let _ = self.slots.rank_by_pid.lock().remove(&pid);
    }

    /// Marks the rank as incomplete if the event for some thread's start was lost, since that
    /// thread's calls were never read. Call it after taking the rank's last events.
    pub fn record_lost_threads(&self) {
        if self.adopted.load(Relaxed) < self.slot.block.threads.get() {
            self.slot.block.unrecorded.add_shared(1);
        }
    }
}

impl CallCounters for RankLease {
    fn route(&self) -> Route {
        Route::Ebpf
    }

    fn block(&self) -> &RankBlock {
        &self.slot.block
    }

    fn time(&self) -> u64 {
        kernel_monotonic_ns()
    }

    fn visit_threads(&self, visit: &mut dyn FnMut(ThreadCounters)) {
        for thread in self.threads.lock().iter() {
            visit(thread.counters());
        }
    }

    fn cost(&self) -> RecordingCost {
        RecordingCost::TotalNs(self.slot.meter.spent_ns.iter().map(|it| it.get() as f64).sum())
    }

    fn is_muted(&self, function: Function) -> bool {
        self.slot.muted.contains(function.index())
    }

    fn missed_init(&self) -> bool {
        self.slot.found_late.get() != 0
    }

    fn wakeup(self: Arc<Self>) -> io::Result<Arc<dyn Wakeup>> {
        Ok(self.slots.wakeups.clone())
    }
}

impl Drop for RankLease {
    fn drop(&mut self) {
        self.threads.get_mut().clear();
        self.slot.clear();
        self.slots.free_ranks.lock().push_back(self.index);
    }
}

pub(crate) struct ThreadLease {
    pub index: u32,
    pub tid: u32,
    pub slot: Shared<ThreadSlot>,
    pub spans: Option<Shared<SpanRing>>,
    slots: Arc<SlotPool>,
}

impl ThreadLease {
    pub fn counters(&self) -> ThreadCounters<'_> {
        let (index, tid) = (self.index, Some(self.tid));
        ThreadCounters { index, tid, block: &self.slot.block, spans: self.spans.as_deref() }
    }
}

impl Drop for ThreadLease {
    fn drop(&mut self) {
        let mut by_tid = self.slots.thread_by_tid.lock();
        if by_tid.get(&self.tid, 0).is_ok_and(|index| index == self.index) {
            // The removal fails only if the thread has just exited and removed its own entry.
            let _ = by_tid.remove(&self.tid);
        }
        self.slot.clear();
        if let Some(spans) = &self.spans {
            spans.clear();
        }
        if let Err(error) = self.slots.free_threads.lock().push(self.index, 0) {
            tracing::warn!("a thread's slot is lost: {error}");
        }
    }
}

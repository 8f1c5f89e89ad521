//! The maps. The agent sizes the slot maps for the machine, and fills the queue of free threads.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, ProgramArray, Queue, RingBuf};
use aya_ebpf::programs::ProbeContext;
use lockstep_abi::probe::{EventKind, Loss, MAX_THREADS, ProbeEvent, RankSlot, ThreadSlot};
use lockstep_abi::{Function, Prepared, Signature, SpanRing};

use crate::losses;

#[map]
static RANK_SLOTS: Array<RankSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static THREAD_SLOTS: Array<ThreadSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static SPANS: Array<SpanRing> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static THREAD_FREE: Queue<u32> = Queue::with_max_entries(1, 0);
#[map]
static THREAD_BY_TID: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
/// By [`RankSlot::request_space`] and handle. Those of ranks that have gone are pushed out in time.
#[map]
static REQUESTS: LruHashMap<[u64; 2], Prepared> = LruHashMap::with_max_entries(1, 0);
/// Holds the program `on_starts`.
#[map]
static ON_STARTS: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(256 << 10, 0);
#[map]
static BELLS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

static SIGNATURES: [Signature; Function::LIMIT / 2] = Function::SIGNATURES;

#[inline(always)]
pub fn signature(function: usize) -> Option<&'static Signature> {
    SIGNATURES.get(core::hint::black_box(function / 2))
}

#[inline(always)]
pub fn request(space: u64, handle: u64) -> Option<&'static mut Prepared> {
    // SAFETY: a map's values stay valid memory, and MPI lets one thread at a time use a request.
    REQUESTS.get_ptr_mut([space, handle]).map(|value| unsafe { &mut *value })
}

/// If there is no room, its starts have no size.
#[inline(always)]
pub fn remember_request(space: u64, handle: u64, prepared: &Prepared) {
    let _ = REQUESTS.insert([space, handle], prepared, 0);
}

/// Most requests that are freed are not persistent, and so not there.
#[inline(always)]
pub fn forget_request(space: u64, handle: u64) {
    let _ = REQUESTS.remove([space, handle]);
}

/// Returns only if the kernel allows no more tail calls.
#[inline(always)]
pub fn tail_call_on_starts(context: &ProbeContext) {
    // SAFETY: callers hold nothing that needs dropping.
    unsafe { ON_STARTS.tail_call(context, 0) }
}

#[inline(always)]
fn tid() -> u32 {
    bpf_get_current_pid_tgid() as u32
}

#[inline(always)]
pub fn rank(index: u32) -> Option<&'static RankSlot> {
    RANK_SLOTS.get(index)
}

#[inline(always)]
fn own_thread() -> Option<(u32, &'static ThreadSlot)> {
    // SAFETY: the value is copied at once, and only this thread changes its entry.
    let index = *unsafe { THREAD_BY_TID.get(tid()) }?;
    Some((index, THREAD_SLOTS.get(index)?))
}

/// The calling thread's slot. One left from before an `exec` belongs to another rank.
#[inline(always)]
pub fn thread(rank: u32) -> Option<&'static ThreadSlot> {
    own_thread()
        .map(|(_, thread)| thread)
        .filter(|thread| thread.owner.get() == u64::from(rank) + 1)
}

#[inline(always)]
pub fn claim_thread(owner: u32, rank: &RankSlot) -> Option<&'static ThreadSlot> {
    let free =
        if rank.live_threads.get() < MAX_THREADS { THREAD_FREE.pop().ok().flatten() } else { None };
    if let Some(index) = free {
        if THREAD_BY_TID.insert(tid(), index, 0).is_ok() {
            let thread = THREAD_SLOTS.get(index)?;
            thread.owner.set(u64::from(owner) + 1);
            thread.index.set(index.into());
            rank.live_threads.add_shared(1);
            rank.block.threads.add_shared(1);
            send_event(EventKind::ThreadStarted, owner, index);
            return Some(thread);
        }
        // There is room, since the index has just left the queue.
        let _ = THREAD_FREE.push(index, 0);
    }
    losses::count(Loss::NoThreadSlot);
    rank.block.unrecorded.add_shared(1);
    None
}

/// The map has a ring for each thread only while timelines are wanted.
#[inline(always)]
pub fn spans(thread: &ThreadSlot) -> Option<&'static SpanRing> {
    SPANS.get(thread.index.get() as u32)
}

/// Forgets the calling thread. The agent reads its slot once more and frees it.
#[inline(always)]
pub fn release_thread() -> Option<(u32, &'static ThreadSlot)> {
    let thread = own_thread()?;
    THREAD_BY_TID.remove(tid()).ok()?;
    Some(thread)
}

/// Wakes the agent, and says whether that worked.
#[inline(always)]
pub fn send_event(what: EventKind, rank: u32, thread: u32) -> bool {
    let sent = EVENTS
        .output::<ProbeEvent>(ProbeEvent { what: what as u32, rank, thread, tid: tid() }, 0)
        .is_ok();
    if !sent {
        losses::count(Loss::RingFull);
    }
    sent
}

/// Wakes the thread that parks ranks. It reads the rest from the rank's block.
#[inline(always)]
pub fn wake_parking_thread() {
    if BELLS.output::<u64>(0, 0).is_err() {
        losses::count(Loss::RingFull);
    }
}

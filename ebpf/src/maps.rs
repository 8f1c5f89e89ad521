//! The BPF maps. Sizes of 1 are placeholders: the agent sizes those maps for the machine as it
//! loads them, and fills the queue of free thread slots.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, ProgramArray, Queue, RingBuf};
use aya_ebpf::programs::ProbeContext;
use lockstep_abi::probe::{Cookie, EventKind, Loss, MAX_THREADS, ProbeEvent, RankSlot, ThreadSlot};
use lockstep_abi::{Function, Prepared, Signature, SpanRing, Word};

use crate::losses;

#[map]
static RANK_SLOTS: Array<RankSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static RANK_BY_PID: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
/// Counts the hits of shared links by processes that have no slot.
#[map]
static STRAY_HITS: Array<Word> = Array::with_max_entries(1, 0);
/// When each process last stopped for its tracer.
#[map]
static TRACED_AT: LruHashMap<u32, u64> = LruHashMap::with_max_entries(1024, 0);
#[map]
static THREAD_SLOTS: Array<ThreadSlot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static SPANS: Array<SpanRing> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static THREAD_FREE: Queue<u32> = Queue::with_max_entries(1, 0);
#[map]
static THREAD_BY_TID: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
/// Persistent requests, keyed by [`RankSlot::request_space`] and handle. The map is LRU, so the
/// entries of ranks that have exited are evicted in time.
#[map]
static REQUESTS: LruHashMap<[u64; 2], Prepared> = LruHashMap::with_max_entries(1, 0);
/// Holds the program `on_starts`.
#[map]
static ON_STARTS: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(256 << 10, 0);
#[map]
static ALARMS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);
#[map]
static WAKEUPS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

/// How many stray hits make one event. A rank can make a few calls before it is given its slot.
const STRAY_HITS_PER_EVENT: u64 = 1024;
/// A process that stops for its tracer again within this time causes no second event, so that
/// `strace` does not wake the agent at every system call.
const TRACED_QUIET_NS: u64 = 20_000_000;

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

/// Stores what a persistent request sends. If the insertion fails, the request's starts are counted
/// without a size.
#[inline(always)]
pub fn remember_request(space: u64, handle: u64, prepared: &Prepared) {
    let _ = REQUESTS.insert([space, handle], prepared, 0);
}

/// Removes a freed request. Most freed requests are not persistent, so a missing key is normal.
#[inline(always)]
pub fn forget_request(space: u64, handle: u64) {
    let _ = REQUESTS.remove([space, handle]);
}

/// Tail-calls `on_starts`. Returns only if the kernel's limit on tail calls has been reached.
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
fn pid() -> u32 {
    (bpf_get_current_pid_tgid() >> 32) as u32
}

/// The index of the calling process's slot.
#[inline(always)]
pub fn rank_index(cookie: Cookie) -> Option<u32> {
    if cookie.rank() != Cookie::ANY_RANK {
        return Some(cookie.rank());
    }
    // SAFETY: the value is copied at once.
    unsafe { RANK_BY_PID.get(pid()) }.copied()
}

#[inline(always)]
pub fn count_stray_hit() {
    let Some(hits) = STRAY_HITS.get(0) else { return };
    hits.add(1);
    if hits.get() % STRAY_HITS_PER_EVENT == 0 {
        send_event(EventKind::StrayHits, 0, 0);
    }
}

/// Tells the agent that the calling thread has stopped for a tracer.
#[inline(always)]
pub fn report_traced(now: u64) {
    // SAFETY: the value is copied at once.
    let last = unsafe { TRACED_AT.get(pid()) }.copied().unwrap_or(0);
    // If the insertion fails, the next stop is reported too.
    let _ = TRACED_AT.insert(pid(), now, 0);
    if now.wrapping_sub(last) > TRACED_QUIET_NS {
        send_event(EventKind::Traced, pid(), 0);
    }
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

/// The calling thread's slot, if it belongs to `rank`. A slot taken before an `exec` belongs to the
/// process's previous rank slot, and is ignored.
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
        // The push cannot fail, since the index has just been popped from this queue.
        let _ = THREAD_FREE.push(index, 0);
    }
    losses::count(Loss::NoThreadSlot);
    rank.block.unrecorded.add_shared(1);
    None
}

/// The thread's ring of recent calls. `None` unless the agent was asked for timelines.
#[inline(always)]
pub fn spans(thread: &ThreadSlot) -> Option<&'static SpanRing> {
    SPANS.get(thread.index.get() as u32)
}

/// Detaches the calling thread from its slot. The agent reads the slot once more and frees it.
#[inline(always)]
pub fn release_thread() -> Option<(u32, &'static ThreadSlot)> {
    let thread = own_thread()?;
    THREAD_BY_TID.remove(tid()).ok()?;
    Some(thread)
}

/// Sends the agent an event. Returns false if the ring buffer is full.
#[inline(always)]
pub fn send_event(what: EventKind, rank: u32, thread: u32) -> bool {
    let ring = if what.is_alarm() { &ALARMS } else { &EVENTS };
    let sent = ring
        .output::<ProbeEvent>(ProbeEvent { what: what as u32, rank, thread, tid: tid() }, 0)
        .is_ok();
    if !sent {
        losses::count(Loss::RingFull);
    }
    sent
}

/// Wakes the agent's thread that parks ranks. The record is empty: that thread reads the rank's
/// block to learn which call began.
#[inline(always)]
pub fn wake_parking_thread() {
    if WAKEUPS.output::<u64>(0, 0).is_err() {
        losses::count(Loss::RingFull);
    }
}

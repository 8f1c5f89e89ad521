//! The hot path: the hooks that run before and after each counted call.
//!
//! A wrapper's `arguments` array is in its stack frame, so the array's address identifies the call.

use lockstep_abi::{Addressee, CallKind, Persistence, RankBlock, ThreadBlock};

use crate::entry::{Binding, WrapperEntry};
use crate::errno::keeping_errno;
use crate::rank::{self, RankRecorder};
use crate::sizes::Size;
use crate::thread::ThreadRecorder;
use crate::{lifecycle, nesting, peers};

/// Records the start of a call, if it is an outermost one.
///
/// # Safety
/// `arguments` are those of a call of `entry`.
#[inline(always)]
pub unsafe fn before(entry: &WrapperEntry, arguments: &[usize]) {
    if entry.kind == CallKind::Setup {
        peers::forget();
    }
    let Some(rank) = lifecycle::counting() else { return };
    let thread = ThreadRecorder::current();
    let frame = arguments.as_ptr().addr();
    if thread.frame.get() != 0 {
        if is_nested(thread, entry, rank, frame) {
            return;
        }
        thread.abandon_call(rank);
    }
    thread.frame.set(frame);
    thread.row.set(entry.row());
    thread.awaits_c_call.set(entry.binding != Binding::C);
    thread.size_pending.set(false);
    thread.is_sized.set(false);

    let shared = &rank.segment.rank;
    let Some(block) = thread.block_or_claim(rank) else { return shared.unrecorded.add_shared(1) };
    block.return_address.set(thread.return_address.get());
    block.enter(shared, entry.function.index(), entry.kind as usize, rank.now());
    if shared.take_wakeup(entry.kind as usize) {
        wake_parking_thread(shared);
    }
    // SAFETY: by this function's contract.
    let size = unsafe {
        match entry.signature.persistence {
            Persistence::Starts | Persistence::StartsAll => {
                let bytes = keeping_errno(|| rank.requests.on_start(entry, arguments, block));
                bytes.map_or(Size::Unknown, Size::Bytes)
            }
            Persistence::Frees => return keeping_errno(|| rank.requests.on_free(entry, arguments)),
            _ => rank.sizes.at_entry(entry, arguments),
        }
    };
    match size {
        Size::Bytes(bytes) => note_size(entry, thread, block, bytes),
        Size::KnownOnSuccess => thread.size_pending.set(true),
        Size::Unknown => {}
    }
}

#[inline(always)]
fn note_size(entry: &WrapperEntry, thread: &ThreadRecorder, block: &ThreadBlock, bytes: u64) {
    // A persistent request sends only when it is started.
    if entry.signature.request == 0 {
        block.sent(bytes);
    }
    thread.bytes.set(bytes);
    thread.is_sized.set(true);
}

/// Wakes the agent's thread that parks ranks. This is the only system call on the hot path, and is
/// made only while this job's ranks are being parked.
#[cold]
fn wake_parking_thread(shared: &RankBlock) {
    // SAFETY: the word lives as long as the process, and waking reads no other argument.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_futex, &raw const shared.calls, libc::FUTEX_WAKE, 1)
    });
}

/// Records the end of a call, if [`before`] recorded its start.
///
/// # Safety
/// `arguments` are those that [`before`] was given.
#[inline(always)]
pub unsafe fn after(entry: &WrapperEntry, arguments: &[usize], result: usize) {
    let thread = ThreadRecorder::current();
    if thread.frame.get() != arguments.as_ptr().addr() {
        return;
    }
    thread.frame.set(0);
    let (Some(rank), Some(block)) = (rank::started(), thread.block()) else { return };
    // SAFETY: by this function's contract, and the size is read only after success.
    unsafe {
        if thread.size_pending.get()
            && entry.succeeded(arguments, result)
            && let Some(bytes) = rank.sizes.on_success(entry, arguments)
        {
            note_size(entry, thread, block, bytes);
        }
    }
    let (shared, now) = (&rank.segment.rank, rank.now());
    if shared.is_traced.get() != 0
        && let Some(spans) = rank.segment.spans.get(thread.slot.get())
    {
        spans.push(block, shared, now);
    }
    block.leave(shared, now);
    let signature = &entry.signature;
    // SAFETY: by this function's contract, and the peer is looked up only after success.
    unsafe {
        if signature.starts() {
            keeping_errno(|| rank.requests.on_started(entry, arguments));
        } else if signature.communicator | signature.request != 0
            && entry.succeeded(arguments, result)
        {
            let peer = rank.peers.of(entry, arguments, thread.slot.get());
            let addressee = peer.map(|peer| Addressee::Known(peer, entry.function.index() as u16));
            let bytes = thread.is_sized.get().then(|| thread.bytes.get());
            if signature.request != 0 {
                keeping_errno(|| rank.requests.on_prepared(entry, arguments, bytes, addressee));
            } else if let Some(addressee) = addressee {
                block.sent_to(addressee, bytes);
            }
        }
    }
}

/// One out-of-line copy of the hooks, which most wrappers share to keep the library small. The
/// commonest functions inline their own copy, specialised for their function.
pub mod shared {
    use super::WrapperEntry;

    /// # Safety
    /// As for [`super::before`].
    #[inline(never)]
    pub unsafe fn before(entry: &WrapperEntry, arguments: &[usize]) {
        // SAFETY: by this function's contract.
        unsafe { super::before(entry, arguments) }
    }

    /// # Safety
    /// As for [`super::after`].
    #[inline(never)]
    pub unsafe fn after(entry: &WrapperEntry, arguments: &[usize], result: usize) {
        // SAFETY: by this function's contract.
        unsafe { super::after(entry, arguments, result) }
    }
}

/// Whether the thread's recorded call is still in progress, further up this stack.
#[inline(always)]
fn is_nested(
    thread: &ThreadRecorder,
    entry: &WrapperEntry,
    rank: &RankRecorder,
    frame: usize,
) -> bool {
    let outer = thread.frame.get();
    if frame >= outer {
        return false;
    }
    // Avoid unwinding in the one common case: MPICH's Fortran layer calls the C function of the
    // same name, or its large-count form.
    if entry.binding == Binding::C && entry.row() == thread.row.get() && thread.awaits_c_call.take()
    {
        return true;
    }
    nesting::has_frame_between(&rank.own_code, frame, outer)
}

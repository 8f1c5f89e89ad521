//! Counts what the programs fail to record, and logs the first loss of each cause.
//!
//! The agent exports the counts as `lockstep_lost_events_total`, and copies the log into its own.
//!
//! Each message must be a literal. With arguments, `warn!` compiles to function calls, which arm64
//! before Linux 6.0 refuses in a program that also makes tail calls.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_log_ebpf::warn;
use lockstep_abi::Word;
use lockstep_abi::probe::Loss;

const CAUSES: u32 = Loss::ALL.len() as u32;

/// The number of losses, by cause.
#[map]
static LOSSES: Array<Word> = Array::with_max_entries(CAUSES, 0);
/// Non-zero if a program on this CPU has just counted what may be a cause's first loss.
#[map]
static HAS_NEW_LOSS: PerCpuArray<Word> = PerCpuArray::with_max_entries(1, 0);
/// The causes that have been logged. Of several CPUs that insert one key, exactly one succeeds.
/// Atomic exchange would do the same, but arm64's JIT has it only from Linux 5.18.
#[map]
static LOGGED_LOSSES: HashMap<u32, u8> = HashMap::with_max_entries(CAUSES, 0);

/// Counts one loss. The program must call [`log_new`] or [`log_ring_full`] before it ends.
#[inline(always)]
pub fn count(cause: Loss) {
    let Some(count) = LOSSES.get(cause as u32) else { return };
    let is_first = count.get() == 0;
    count.add_shared(1);
    if is_first && let Some(flag) = HAS_NEW_LOSS.get(0) {
        flag.set(1);
    }
}

/// Logs each cause whose first loss has just been counted. Otherwise it only reads one flag.
///
/// Writing a record takes hundreds of instructions. At the end of a program the verifier checks
/// them once, where in [`count`] it would check them on every path to every possible loss.
#[inline(always)]
pub fn log_new(context: &impl EbpfContext) {
    let Some(flag) = HAS_NEW_LOSS.get(0).filter(|flag| flag.get() != 0) else { return };
    flag.set(0);
    log_ring_full(context);
    if take_first(Loss::NoThreadSlot) {
        warn!(context, "first no_thread_slot loss: no slot was free, so a call was not counted");
    }
    if take_first(Loss::UnreadableArgument) {
        warn!(context, "first unreadable_argument loss: a datatype's size could not be read");
    }
    if take_first(Loss::UnseenExit) {
        warn!(context, "first unseen_exit loss: a call's end was not seen, so its time is inexact");
    }
}

/// The part of [`log_new`] for a program that can lose nothing but an event.
#[inline(always)]
pub fn log_ring_full(context: &impl EbpfContext) {
    if take_first(Loss::RingFull) {
        warn!(context, "first ring_full loss: a BPF ring buffer had no room for an event");
    }
}

/// Whether the cause has had a loss that is not yet logged. Returns true only once for each cause.
#[inline(always)]
fn take_first(cause: Loss) -> bool {
    LOSSES.get(cause as u32).is_some_and(|count| count.get() != 0)
        && LOGGED_LOSSES.insert(cause as u32, 0, BPF_NOEXIST.into()).is_ok()
}

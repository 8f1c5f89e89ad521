//! Thread-local state: the call in progress, and the block that the thread holds until it exits.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lockstep_abi::ThreadBlock;
use lockstep_abi::shim::MAX_THREADS;

use crate::errno::keeping_errno;
use crate::rank::{self, RankRecorder};

/// One bit for each block that a live thread holds.
static HELD: [AtomicU64; MAX_THREADS / 64] = [const { AtomicU64::new(0) }; MAX_THREADS / 64];
/// One more than the highest block ever held.
static USED: AtomicUsize = AtomicUsize::new(0);
/// The pthread key whose destructor frees an exiting thread's block.
static EXIT_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// One thread's state. It is all zeroes when the thread starts.
#[repr(C)]
pub struct ThreadRecorder {
    /// The latest call's return address. It must be the first field, for [`note_return_address`].
    pub return_address: Cell<u64>,
    /// The stack address of the outermost call in progress, or 0.
    pub frame: Cell<usize>,
    /// Whether the size of the call in progress is to be read once the call has succeeded.
    pub size_pending: Cell<bool>,
    /// The size of the call in progress, if `is_sized`.
    pub bytes: Cell<u64>,
    pub is_sized: Cell<bool>,
    /// Whether the call in progress came from Fortran and has not yet reached the C function.
    pub awaits_c_call: Cell<bool>,
    /// The table row of the call in progress. A function shares its row with its large-count form.
    pub row: Cell<usize>,
    block: Cell<Option<&'static ThreadBlock>>,
    pub slot: Cell<usize>,
}

// `thread_local!` in a shared library calls `__tls_get_addr`, which can lock and allocate after a
// `dlopen`. Stable Rust cannot ask for the initial-exec model, so the variable is declared by hand.
std::arch::global_asm!(
    ".pushsection .tbss.lockstep_thread, \"awT\", %nobits",
    ".globl lockstep_thread",
    ".hidden lockstep_thread",
    ".type lockstep_thread, %tls_object",
    ".balign {align}",
    "lockstep_thread: .zero {size}",
    ".popsection",
    align = const align_of::<ThreadRecorder>(),
    size = const size_of::<ThreadRecorder>(),
);

/// The body of a naked function that stores its return address in the [`ThreadRecorder`] and goes on to
/// `$target`. Stable Rust has no other way to read it. Only scratch registers change.
macro_rules! note_return_address {
    ($target:path) => {
        cfg_select! {
            target_arch = "aarch64" => {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "adrp x16, :gottprel:lockstep_thread",
                    "ldr x16, [x16, :gottprel_lo12:lockstep_thread]",
                    "mrs x17, tpidr_el0",
                    "str x30, [x17, x16]",
                    "b {}",
                    ".cfi_endproc",
                    sym $target,
                )
            }
            _ => {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "mov r11, qword ptr [rip + lockstep_thread@GOTTPOFF]",
                    "mov r10, qword ptr [rsp]",
                    "mov qword ptr fs:[r11], r10",
                    "jmp {}",
                    ".cfi_endproc",
                    sym $target,
                )
            }
        }
    };
}
pub(crate) use note_return_address;

impl ThreadRecorder {
    /// The calling thread's state. Do not keep it across a call: a coroutine can change threads.
    #[inline(always)]
    pub fn current() -> &'static Self {
        let thread: *const Self;
        // SAFETY: this is the platform's initial-exec sequence for the variable above, which lives
        // as long as the thread. `ThreadRecorder` is not `Sync`, and all zeroes is a valid one.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                "mov {0}, qword ptr fs:[0]",
                "add {0}, qword ptr [rip + lockstep_thread@GOTTPOFF]",
                out(reg) thread,
                options(nostack, readonly),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "adrp {0}, :gottprel:lockstep_thread",
                "ldr {0}, [{0}, :gottprel_lo12:lockstep_thread]",
                "mrs {1}, tpidr_el0",
                "add {0}, {0}, {1}",
                out(reg) thread,
                out(reg) _,
                options(nostack, readonly),
            );
            &*thread
        }
    }

    #[inline(always)]
    pub fn block(&self) -> Option<&'static ThreadBlock> {
        self.block.get()
    }

    /// The thread's block, claimed on first use. `None` while other threads hold every block.
    #[inline(always)]
    pub fn block_or_claim(&self, rank: &RankRecorder) -> Option<&'static ThreadBlock> {
        self.block().or_else(|| self.claim(rank))
    }

    /// Ends the recorded call, if there is one, as a call whose return was not seen.
    #[cold]
    pub fn abandon_call(&self, rank: &RankRecorder) {
        if self.frame.replace(0) != 0
            && let Some(block) = self.block()
        {
            block.abandon(&rank.segment.rank, rank.now());
        }
    }

    #[cold]
    fn claim(&self, rank: &RankRecorder) -> Option<&'static ThreadBlock> {
        let slot = HELD.iter().enumerate().find_map(|(index, word)| {
            // `bits | (bits + 1)` sets the lowest clear bit.
            let held = word.fetch_update(AcqRel, Acquire, |bits| Some(bits | bits.checked_add(1)?));
            Some(index * 64 + held.ok()?.trailing_ones() as usize)
        })?;
        let used = USED.fetch_max(slot + 1, AcqRel);
        rank.segment.rank.threads.add_shared((slot + 1).saturating_sub(used) as u64);
        if let Some(&key) = EXIT_KEY.get() {
            // SAFETY: the key is live. Any value but null makes its destructor run.
            keeping_errno(|| unsafe { libc::pthread_setspecific(key, ptr::dangling()) });
        }
        self.slot.set(slot);
        self.block.set(rank.segment.threads.get(slot));
        self.block()
    }
}

/// Registers a destructor that frees each thread's block when the thread exits.
pub fn reuse_blocks_of_ended_threads() {
    let mut key = 0;
    // SAFETY: `key` is writable, and the library is never unloaded.
    if unsafe { libc::pthread_key_create(&raw mut key, Some(release)) } == 0 {
        let _ = EXIT_KEY.set(key);
    }
}

extern "C" fn release(_: *mut c_void) {
    let Some(rank) = rank::started() else { return };
    let thread = ThreadRecorder::current();
    thread.abandon_call(rank);
    if thread.block.take().is_some() {
        let slot = thread.slot.get();
        HELD[slot / 64].fetch_and(!(1 << (slot % 64)), Release);
    }
}

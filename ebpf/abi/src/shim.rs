//! How the PMPI library shares its blocks with an agent.
//!
//! As `MPI_Init` begins, the library creates a memfd that holds one [`Segment`], and seals its
//! size. The library connects a `SOCK_SEQPACKET` socket to the agent and sends one byte with the
//! descriptor, then one more byte when the rank starts and when it finishes. The library never
//! waits for an answer, and the agent trusts nothing in the segment.
//!
//! While ranks are being parked, [`RankBlock::take_wakeup`] can return true. The library then wakes
//! the futex at [`RankBlock::calls`].

use crate::blocks::{RankBlock, ThreadBlock};
use crate::spans::SpanRing;
use crate::word::Word;

/// The version of [`Segment`]'s layout. An agent refuses a segment with any other.
pub const VERSION: u64 = 3;

/// The library's file name.
pub const FILE_NAME: &str = "liblockstep_pmpi.so";

/// The variable that names the agent's socket: a path, or `@` and an abstract name.
pub const SOCKET_VARIABLE: &str = "LOCKSTEP_SOCKET";

/// Where `node-agent` listens unless it is given another state directory.
pub const DEFAULT_SOCKET: &str = "/run/lockstep/pmpi.sock";

/// The most live threads of one rank whose calls are recorded. An exited thread's block is reused.
pub const MAX_THREADS: usize = 256;

/// How many of a rank's threads can be recorded in a timeline.
pub const MAX_TRACED_THREADS: usize = 16;

/// The shared memory of one rank. Pages that no thread touches take no memory.
#[repr(C)]
pub struct Segment {
    /// The [`VERSION`] of the library that created the segment.
    pub version: Word,
    /// What recording one call costs, in picoseconds, as the library measured it.
    pub call_cost_ps: Word,
    /// The source of the blocks' times. It is set before [`RankBlock::started_at`].
    pub clock: TickClock,
    /// The rank's counters. [`RankBlock::threads`] says how many of `threads` have been used.
    pub rank: RankBlock,
    /// A block for each thread that calls MPI.
    pub threads: [ThreadBlock; MAX_THREADS],
    /// Recent calls of the first few of `threads`, for timelines.
    pub spans: [SpanRing; MAX_TRACED_THREADS],
}

/// Converts the processor's cycle counter to nanoseconds, which is cheaper than `clock_gettime`.
#[repr(C)]
pub struct TickClock {
    /// Nanoseconds per tick, times 2³². Zero means that times come from `CLOCK_MONOTONIC`.
    pub scale: Word,
}

impl TickClock {
    /// The time in nanoseconds from an arbitrary origin. `monotonic` reads `CLOCK_MONOTONIC`.
    #[inline(always)]
    pub fn now(&self, monotonic: impl FnOnce() -> u64) -> u64 {
        match self.scale.get() {
            0 => monotonic(),
            scale => ((u128::from(ticks()) * u128::from(scale)) >> 32) as u64,
        }
    }
}

/// Reads the processor's cycle counter. Returns 0 on processors other than x86-64 and arm64.
#[inline(always)]
pub fn ticks() -> u64 {
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
            unsafe { core::arch::x86_64::_rdtsc() }
        }
        target_arch = "aarch64" => {
            let ticks: u64;
            // SAFETY: Linux lets user space read the virtual counter.
            unsafe { core::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack)) };
            ticks
        }
        _ => 0,
    }
}

//! How the PMPI library shares its blocks with an agent.
//!
//! As `MPI_Init` begins, the library makes a memfd that holds one [`Segment`] and seals its size.
//! It connects a `SOCK_SEQPACKET` socket to the agent and sends one byte with the descriptor. It
//! sends another byte whenever the rank starts or finishes. It never waits for an answer, and the
//! agent trusts nothing in the segment. When [`RankBlock::take_wakeup`] says so, which happens only
//! while ranks are being parked, it wakes the futex at [`RankBlock::calls`].

use crate::{RankBlock, SpanRing, ThreadBlock, Word};

/// The layout of [`Segment`]. An agent refuses any other.
pub const VERSION: u64 = 2;

/// The library's file name.
pub const FILE_NAME: &str = "liblockstep_pmpi.so";

/// The variable that names the agent's socket: a path, or `@` and an abstract name.
pub const SOCKET_VARIABLE: &str = "LOCKSTEP_SOCKET";

/// Where `node-agent` listens unless it has another state directory.
pub const DEFAULT_SOCKET: &str = "/run/lockstep/pmpi.sock";

/// The most threads of one rank that can be calling MPI. An ended thread's block is used again.
pub const MAX_THREADS: usize = 256;

/// The first this many of those threads can be traced.
pub const MAX_TRACED_THREADS: usize = 16;

/// All that the library records. Pages that no thread touches take no memory.
#[repr(C)]
pub struct Segment {
    /// [`VERSION`].
    pub version: Word,
    /// What recording one call costs, in picoseconds, as the library measured it.
    pub call_cost_ps: Word,
    /// The source of the blocks' times. It is set before [`RankBlock::started_at`].
    pub clock: TickClock,
    /// [`RankBlock::threads`] says how many of `threads` have been used.
    pub rank: RankBlock,
    /// One for each thread that calls MPI.
    pub threads: [ThreadBlock; MAX_THREADS],
    /// For the first few of `threads`.
    pub spans: [SpanRing; MAX_TRACED_THREADS],
}

/// Turns the processor's counter into nanoseconds, which is cheaper than `clock_gettime`.
#[repr(C)]
pub struct TickClock {
    /// Nanoseconds a tick, times 2³². Zero means that times come from `CLOCK_MONOTONIC`.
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

/// The processor's counter, or 0 where it has none that we know.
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

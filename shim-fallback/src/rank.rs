//! The process-wide state that recording a call needs, and whether calls are being recorded.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence};

use lockstep_abi::shim::Segment;
use lockstep_abi::{Addressee, MessagePeer, RankBlock, ThreadBlock};

use crate::clock;
use crate::peers::Peers;
use crate::requests::PersistentRequests;
use crate::sizes::Sizes;

/// The first value of [`STAGE`]: no call that starts MPI has been seen.
pub const UNSEEN: u8 = 0;
pub const INITIALIZING: u8 = 1;
pub const COUNTING: u8 = 2;
pub const FINISHED: u8 = 3;
/// Nothing is recorded: there is no agent, or this process is a forked child of the rank.
pub const UNOBSERVED: u8 = 4;

pub static STAGE: AtomicU8 = AtomicU8::new(UNSEEN);
pub static RANK: OnceLock<RankRecorder> = OnceLock::new();

/// The state that the hooks need to record a call.
pub struct RankRecorder {
    pub segment: &'static Segment,
    pub sizes: Sizes,
    pub peers: Peers,
    pub requests: PersistentRequests,
    /// Where this library is mapped.
    pub own_code: Range<usize>,
}

impl RankRecorder {
    /// Reads the rank's clock, which stops while the agent keeps the rank frozen.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        let frozen_ns = &self.segment.rank.frozen_ns;
        loop {
            let frozen = frozen_ns.get();
            compiler_fence(SeqCst);
            let now = self.segment.clock.now(clock::monotonic);
            compiler_fence(SeqCst);
            // A freeze between the two reads would pair the time with the wrong total.
            if frozen_ns.get() == frozen {
                return now.wrapping_sub(frozen);
            }
        }
    }
}

/// The rank's state, if this process may write to the shared blocks.
#[inline(always)]
pub fn started() -> Option<&'static RankRecorder> {
    if matches!(STAGE.load(Acquire), COUNTING | FINISHED) { RANK.get() } else { None }
}

/// Measures what recording one call costs, in picoseconds, by recording calls in scratch blocks.
pub fn measure_cost(rank: &RankRecorder) -> u64 {
    const CALLS: u64 = 64;
    // SAFETY: all zeroes is a fresh block.
    let scratch = unsafe { Box::<(RankBlock, ThreadBlock)>::new_zeroed().assume_init() };
    let round = |_| {
        let start = rank.now();
        for _ in 0..CALLS {
            let (shared, block) = std::hint::black_box(&*scratch);
            block.return_address.set(1);
            block.enter(shared, 0, 0, rank.now());
            block.sent(8);
            block.leave(shared, rank.now());
            block.sent_to(Addressee::Known(MessagePeer::Own, 0), Some(8));
        }
        rank.now().saturating_sub(start).saturating_mul(1000) / CALLS
    };
    (0..8).map(round).min().unwrap_or(0)
}

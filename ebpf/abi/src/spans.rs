//! A ring of a thread's most recent calls, for timelines. The writer never waits for the reader.

use crate::blocks::{RankBlock, ThreadBlock};
use crate::function::Function;
use crate::word::{Word, bounded};

const FUNCTION_BITS: u32 = 10;

/// A call that has ended. Unlike the times in the blocks, these include time spent frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSpan {
    /// The MPI function.
    pub function: Function,
    /// When the call began, in nanoseconds.
    pub start: u64,
    /// The call's duration in nanoseconds.
    pub length: u64,
}

/// The last [`CAPACITY`](Self::CAPACITY) calls of one thread.
#[repr(C)]
pub struct SpanRing {
    written: Word,
    spans: [[Word; 2]; Self::CAPACITY],
}

impl SpanRing {
    /// How many calls the ring holds.
    pub const CAPACITY: usize = 4096;

    /// Records the thread's call in progress, which ends at `now` on the rank's clock.
    #[inline(always)]
    pub fn push(&self, thread: &ThreadBlock, rank: &RankBlock, now: u64) {
        let written = self.written.get();
        let [start, rest] = &self.spans[bounded(written as usize) % Self::CAPACITY];
        let began = thread.began();
        let length = now.wrapping_add(rank.frozen_ns.get()).saturating_sub(began);
        start.set(began);
        rest.set(length << FUNCTION_BITS | thread.function.get());
        #[cfg(not(target_arch = "bpf"))]
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        self.written.set(written.wrapping_add(1));
    }

    /// How many calls have ever been recorded.
    pub fn written(&self) -> u64 {
        self.written.get()
    }

    /// The `nth` call ever recorded, or `None` if it has been overwritten.
    #[cfg(not(target_arch = "bpf"))]
    pub fn get(&self, nth: u64) -> Option<CallSpan> {
        use core::sync::atomic::{Ordering, fence};

        fence(Ordering::Acquire);
        let [start, rest] = self.spans[nth as usize % Self::CAPACITY].each_ref().map(Word::get);
        fence(Ordering::Acquire);
        let function = Function::from_index(rest as usize % (1 << FUNCTION_BITS))?;
        (self.written().wrapping_sub(nth) < Self::CAPACITY as u64).then_some(CallSpan {
            function,
            start,
            length: rest >> FUNCTION_BITS,
        })
    }
}

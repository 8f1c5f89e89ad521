//! The event queue of a simulated farm.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Items ordered by their end times, the soonest first.
pub(super) struct EndQueue<T>(BinaryHeap<Reverse<(u64, T)>>);

impl<T: Ord> EndQueue<T> {
    pub fn new() -> Self {
        Self(BinaryHeap::new())
    }

    pub fn push(&mut self, time: f64, item: T) {
        // `f64` is not `Ord`, but non-negative floats sort as their bit patterns do.
        self.0.push(Reverse((time.to_bits(), item)));
    }

    pub fn pop(&mut self) -> Option<(f64, T)> {
        self.0.pop().map(|Reverse((time, item))| (f64::from_bits(time), item))
    }
}

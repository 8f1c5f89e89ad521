//! Values in shared memory, which a rank writes while the agent reads. Each is one word, so no read
//! is ever torn.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering;

/// A number in shared memory. Arithmetic wraps, since a job can write any value into the PMPI
/// library's segment.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    /// The present value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        cfg_select! {
            // SAFETY: the word is aligned and ours. LLVM has no atomic load for the base BPF
            // instruction set, where a plain one is atomic.
            target_arch = "bpf" => unsafe { self.0.as_ptr().read_volatile() },
            _ => self.0.load(Ordering::Relaxed),
        }
    }

    /// Replaces the value.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        cfg_select! {
            // SAFETY: as in `get`.
            target_arch = "bpf" => unsafe { self.0.as_ptr().write_volatile(value) },
            _ => self.0.store(value, Ordering::Relaxed),
        }
    }

    /// Adds to a word that has a single writer.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Adds to a word that several threads write.
    #[inline(always)]
    pub fn add_shared(&self, amount: u64) {
        #[cfg(not(target_arch = "bpf"))]
        self.0.fetch_add(amount, Ordering::SeqCst);
        // Rust has no `fetch_add` for BPF, but every kernel has this instruction.
        // SAFETY: it adds atomically to the aligned word that `self` owns.
        #[cfg(target_arch = "bpf")]
        unsafe {
            core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0.as_ptr(), in(reg) amount);
        }
    }
}

/// A total of nanoseconds that includes the interval in progress, so a hung call keeps counting.
///
/// While stopped, the word holds the total. While running, it holds the clock minus the total. The
/// lowest bit says which. Starting or stopping twice changes nothing, so threads that race reach
/// the same result.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Stopwatch(Word);

impl Stopwatch {
    /// Starts counting from `now`.
    #[inline(always)]
    pub fn start(&self, now: u64) {
        let word = self.0.get();
        if word & 1 == 0 {
            self.0.set((now << 1).wrapping_sub(word) | 1);
        }
    }

    /// Stops counting at `now`.
    #[inline(always)]
    pub fn stop(&self, now: u64) {
        let word = self.0.get();
        if word & 1 == 1 {
            self.0.set((now << 1).wrapping_sub(word - 1));
        }
    }

    /// Whether an interval is in progress.
    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.0.get() & 1 == 1
    }

    /// The total at `now`. It can be slightly low if the running interval began after `now` was
    /// read.
    pub fn read(&self, now: u64) -> u64 {
        let word = self.0.get();
        let doubled = if word & 1 == 1 { (now << 1).wrapping_sub(word - 1) } else { word };
        (doubled.cast_signed() >> 1).max(0).cast_unsigned()
    }
}

/// Splits a word into its lower and upper `int`.
#[inline(always)]
pub fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// Hides a value's range from LLVM, which would otherwise optimise away the bounds check that the
/// BPF verifier needs to see.
#[inline(always)]
pub(crate) fn bounded(value: usize) -> usize {
    if cfg!(target_arch = "bpf") { core::hint::black_box(value) } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopwatch_sums_its_intervals_and_the_open_one() {
        let watch = Stopwatch::default();
        watch.start(100);
        watch.start(120);
        watch.stop(130);
        watch.stop(140);
        assert_eq!(watch.read(500), 30);
        watch.start(1000);
        assert_eq!(watch.read(1007), 37);
    }

    #[test]
    fn a_reading_from_before_the_start_is_not_huge() {
        let watch = Stopwatch::default();
        watch.start(100);
        assert_eq!(watch.read(90), 0);
    }
}

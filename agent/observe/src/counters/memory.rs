//! Maps memory that a BPF program or a rank writes while the observer reads it.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};

use lockstep_abi::probe::{RankSlot, ThreadSlot};
use lockstep_abi::shim::Segment;
use lockstep_abi::{SpanRing, Word};
use memmap2::{MmapOptions, MmapRaw};

/// A type that can live in memory that others write.
///
/// # Safety
/// It must consist of [`Word`]s alone, so that any bytes are valid and every access is atomic.
pub(crate) unsafe trait Words {}

// SAFETY: `lockstep_abi` builds `RankSlot` from `Word`s alone.
unsafe impl Words for RankSlot {}
// SAFETY: `lockstep_abi` builds `ThreadSlot` from `Word`s alone.
unsafe impl Words for ThreadSlot {}
// SAFETY: `lockstep_abi` builds `Segment` from `Word`s alone.
unsafe impl Words for Segment {}
// SAFETY: `lockstep_abi` builds `SpanRing` from `Word`s alone.
unsafe impl Words for SpanRing {}

/// One `T` mapped from a file that cannot shrink.
pub(crate) struct Shared<T> {
    map: MmapRaw,
    value: PhantomData<T>,
}

impl<T: Words> Shared<T> {
    /// Maps the `index`th `T` of the file. Mapping one at a time keeps unused slots out of memory.
    pub fn map(file: BorrowedFd, index: u32) -> io::Result<Self> {
        let offset = u64::from(index) * size_of::<T>() as u64;
        let map =
            MmapOptions::new().offset(offset).len(size_of::<T>()).map_raw(file.as_raw_fd())?;
        Ok(Self { map, value: PhantomData })
    }

    /// Zeroes the value, which resets any of the blocks.
    pub fn clear(&self) {
        // SAFETY: the mapping is this long and aligned, and `T` is made of words.
        let words: &[Word] =
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), size_of::<T>() / 8) };
        for word in words {
            word.set(0);
        }
    }
}

impl<T: Words> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping holds one aligned `T` for as long as `self` lives; see `Words`.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

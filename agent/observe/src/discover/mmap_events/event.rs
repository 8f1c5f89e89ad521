//! What one perf record says of a process.

use std::ops::Range;

/// A file as `PERF_RECORD_MMAP2` names it: device, inode and the inode's generation.
pub(crate) type FileId = [u64; 3];

#[derive(Debug, PartialEq)]
pub(crate) enum MmapEvent {
    Mapped { pid: u32, addresses: Range<u64>, file: FileId },
    Executed { pid: u32 },
    Forked { parent: u32, child: u32 },
    Exited { pid: u32 },
    Lost(u64),
}

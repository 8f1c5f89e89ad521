//! Perf events and their ring buffers.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Buf;
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{
    self as sys, PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page,
};

/// What an event observes.
#[derive(Clone, Copy)]
pub enum PerfTarget {
    /// The thread with this id, on any CPU.
    Thread(u32),
    /// Every thread, while it runs on this CPU.
    Cpu(u32),
}

/// `perf_event_open(2)`, for an event with no ring buffer.
pub fn open(mut attributes: perf_event_attr, subject: PerfTarget) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf_event_attr>() as u32;
    let (pid, cpu) = match subject {
        PerfTarget::Thread(tid) => (tid.cast_signed(), -1),
        PerfTarget::Cpu(cpu) => (-1, cpu.cast_signed()),
    };
    // SAFETY: the attributes are initialised and carry their own size. The kernel validates any
    // address in them, and only reads from it.
    let fd = unsafe {
        perf_event_open_sys::perf_event_open(
            &raw mut attributes,
            pid,
            cpu,
            -1,
            PERF_FLAG_FD_CLOEXEC.into(),
        )
    };
    // SAFETY: `perf_event_open` has just returned the descriptor, so nothing else owns it.
    if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(fd) }) }
}

/// The attributes of an event that copies registers and the top of the user stack after every
/// `period_ns` of CPU time. `registers` has a bit for each register, numbered as in
/// `asm/perf_regs.h`.
pub fn stack_samples(period_ns: u64, registers: u64, stack_bytes: usize) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_CPU_CLOCK.into(),
        sample_type: u64::from(sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER),
        sample_regs_user: registers,
        sample_stack_user: stack_bytes as u32,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = period_ns;
    attributes
}

/// The registers, lowest number first, and the stack in a record of [`stack_samples`]. `None` for
/// a thread with no user state, as at its exit. The layout is in `perf_event_open(2)`.
pub fn parse_sample(mut body: &[u8], registers: u64) -> Option<(impl Iterator<Item = u64>, &[u8])> {
    body.try_get_u64_ne().ok().filter(|&abi| abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64))?;
    let (words, mut rest) = body.split_at_checked(8 * registers.count_ones() as usize)?;
    let room = rest.try_get_u64_ne().ok()?;
    let (copy, mut rest) = rest.split_at_checked(room as usize)?;
    let stack = copy.get(..rest.try_get_u64_ne().ok()? as usize)?;
    Some((words.as_chunks::<8>().0.iter().map(|&word| u64::from_ne_bytes(word)), stack))
}

/// An event with the buffer that the kernel writes its records into.
pub struct PerfRing {
    map: MmapRaw,
    /// The offset in the mapping at which the records begin, after one page of control fields.
    start: usize,
    event: OwnedFd,
}

impl PerfRing {
    /// Opens an event and maps its buffer. `bytes` must be a power of two, and at least a page.
    pub fn open(
        attributes: perf_event_attr,
        subject: PerfTarget,
        bytes: usize,
    ) -> io::Result<Self> {
        let event = open(attributes, subject)?;
        let start = procfs::page_size() as usize;
        Ok(Self { map: MmapOptions::new().len(start + bytes).map_raw(&event)?, start, event })
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word in the control page, which stays mapped for
        // as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// The records from a position to the end of the buffer, at most `length` bytes of them.
    fn bytes(&self, position: u64, length: usize) -> &[u8] {
        let size = self.map.len() - self.start;
        let from = position as usize % size;
        // SAFETY: the range is inside the mapping, and the kernel leaves unread records alone.
        unsafe {
            std::slice::from_raw_parts(
                self.map.as_ptr().add(self.start + from),
                length.min(size - from),
            )
        }
    }

    /// The position up to which the kernel has written.
    fn head(&self) -> u64 {
        self.control(std::mem::offset_of!(perf_event_mmap_page, data_head)).load(Ordering::Acquire)
    }

    /// The position up to which we have read.
    fn tail(&self) -> &AtomicU64 {
        self.control(std::mem::offset_of!(perf_event_mmap_page, data_tail))
    }

    /// Whether no record is waiting.
    pub fn is_empty(&self) -> bool {
        self.head() == self.tail().load(Ordering::Relaxed)
    }

    /// Consumes the waiting records, calling `each` with the type, the `misc` field and the body.
    pub fn drain(&mut self, mut each: impl FnMut(u32, u16, &[u8])) {
        let (head, tail) = (self.head(), self.tail());
        let mut position = tail.load(Ordering::Relaxed);
        while position < head {
            // Records are multiples of eight bytes, so a header never wraps.
            let mut header = self.bytes(position, 8);
            let (kind, misc, size) =
                (header.get_u32_ne(), header.get_u16_ne(), header.get_u16_ne().max(8));
            let length = usize::from(size) - 8;
            let body = self.bytes(position + 8, length);
            if body.len() == length {
                each(kind, misc, body);
            } else {
                each(kind, misc, &[body, self.bytes(0, length - body.len())].concat());
            }
            position += u64::from(size);
        }
        tail.store(position, Ordering::Release);
    }
}

impl AsFd for PerfRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl AsRawFd for PerfRing {
    fn as_raw_fd(&self) -> RawFd {
        self.event.as_raw_fd()
    }
}

//! The ring buffer by which the probes report that a monitored rank has begun a call.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;

use crate::counters::Wakeup;

/// Shared by all ranks. It is separate from the ring of events so that it wakes only the time
/// slicer, and not the observer. Its records carry no data.
pub(super) struct WakeupRing {
    ring: Mutex<RingBuf<MapData>>,
    fd: OwnedFd,
}

impl WakeupRing {
    pub fn new(ring: RingBuf<MapData>) -> io::Result<Self> {
        Ok(Self { fd: ring.as_fd().try_clone_to_owned()?, ring: Mutex::new(ring) })
    }
}

impl AsFd for WakeupRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Wakeup for WakeupRing {
    fn clear(&self) {
        let mut ring = self.ring.lock();
        while ring.next().is_some() {}
    }
}

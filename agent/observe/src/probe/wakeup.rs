//! The ring buffer by which a watched rank says that it has begun a call.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;

/// Apart from the other events, so that it wakes the thread that parks ranks and no other.
pub(crate) struct WakeupRing {
    ring: Mutex<RingBuf<MapData>>,
    fd: OwnedFd,
}

impl WakeupRing {
    pub(super) fn new(ring: RingBuf<MapData>) -> io::Result<Self> {
        Ok(Self { fd: ring.as_fd().try_clone_to_owned()?, ring: Mutex::new(ring) })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn silence(&self) {
        let mut ring = self.ring.lock();
        while ring.next().is_some() {}
    }
}

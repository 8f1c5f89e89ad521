//! The time slicer's command queue, whose reader never waits for a writer.
//!
//! The reader is a real-time thread. With an ordinary channel it could spin on a half-written slot,
//! and so starve the very thread that has to finish the write.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub(super) struct CommandQueue<T> {
    items: Mutex<Vec<T>>,
    wakeup: EventFd,
}

impl<T> CommandQueue<T> {
    pub(super) fn new() -> io::Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { items: Mutex::default(), wakeup })
    }

    pub(super) fn post(&self, item: T) {
        self.items.lock().unwrap_or_else(PoisonError::into_inner).push(item);
        // The write fails only if the eventfd is already readable.
        let _ = self.wakeup.write(1);
    }

    /// Takes the queued items, waiting for at most `timeout`. It may return early with none, and
    /// always wakes when one of `others` becomes readable.
    pub(super) fn collect<'a>(
        &'a self,
        timeout: Duration,
        others: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Vec<T> {
        let mut descriptors: Vec<_> = std::iter::once(self.wakeup.as_fd()).chain(others).collect();
        descriptors.dedup_by_key(|wakeup| wakeup.as_raw_fd());
        let mut polled: Vec<_> =
            descriptors.into_iter().map(|wakeup| PollFd::new(wakeup, PollFlags::POLLIN)).collect();
        if ppoll(&mut polled, Some(timeout.into()), None).is_err() || polled[0].any() != Some(true)
        {
            return Vec::new();
        }
        let _ = self.wakeup.read();
        // A writer that holds the lock now will signal the eventfd again after releasing it.
        self.items.try_lock().map(|mut items| std::mem::take(&mut *items)).unwrap_or_default()
    }
}

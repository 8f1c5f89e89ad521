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
    letters: Mutex<Vec<T>>,
    bell: EventFd,
}

impl<T> CommandQueue<T> {
    pub(super) fn new() -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { letters: Mutex::default(), bell })
    }

    pub(super) fn post(&self, letter: T) {
        self.letters.lock().unwrap_or_else(PoisonError::into_inner).push(letter);
        // The write fails only if the eventfd is already readable.
        let _ = self.bell.write(1);
    }

    /// Takes the queued items, waiting for at most `timeout`. It may return early with none, and
    /// always wakes when one of `others` becomes readable.
    pub(super) fn collect<'a>(
        &'a self,
        timeout: Duration,
        others: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Vec<T> {
        let mut bells: Vec<_> = std::iter::once(self.bell.as_fd()).chain(others).collect();
        bells.dedup_by_key(|bell| bell.as_raw_fd());
        let mut ringing: Vec<_> =
            bells.into_iter().map(|bell| PollFd::new(bell, PollFlags::POLLIN)).collect();
        if ppoll(&mut ringing, Some(timeout.into()), None).is_err()
            || ringing[0].any() != Some(true)
        {
            return Vec::new();
        }
        let _ = self.bell.read();
        // A writer that holds the lock now will signal the eventfd again after releasing it.
        self.letters.try_lock().map(|mut letters| std::mem::take(&mut *letters)).unwrap_or_default()
    }
}

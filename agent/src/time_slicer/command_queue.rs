//! A queue whose reader never waits for a writer.
//!
//! A real-time thread must not: a channel that spins on a half-written slot would starve the very
//! thread that it waits for.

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
        // It fails only if the bell is ringing already.
        let _ = self.bell.write(1);
    }

    /// Waits for at most `timeout`. It may return nothing sooner, and does if one of `others` rings.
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
        // A writer that holds the lock will ring again.
        self.letters.try_lock().map(|mut letters| std::mem::take(&mut *letters)).unwrap_or_default()
    }
}

//! Has the kernel send a process `SIGCONT` when the agent dies, even if its guardian dies with it.
//!
//! `lockstep thaw` cannot tell a batch system's rank that we have stopped from one that its owner has.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// From `asm-generic/fcntl.h`.
const F_SETSIG: i32 = 10;

/// A pipe whose ends both signal the process. Whichever the kernel closes first, the other sends the
/// signal. Dropping it sends none.
#[derive(Debug)]
pub(super) struct LastThaw([OwnedFd; 2]);

impl LastThaw {
    pub(super) fn new(pid: u32) -> io::Result<Self> {
        let thaw = Self(nix::unistd::pipe2(OFlag::O_CLOEXEC)?.into());
        for end in &thaw.0 {
            for (command, argument) in
                [(libc::F_SETOWN, pid.cast_signed()), (F_SETSIG, libc::SIGCONT)]
            {
                // SAFETY: the descriptor is ours, and both commands take an integer.
                Errno::result(unsafe { libc::fcntl(end.as_raw_fd(), command, argument) })?;
            }
            fcntl(end, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
        }
        Ok(thaw)
    }
}

impl Drop for LastThaw {
    fn drop(&mut self) {
        for end in &self.0 {
            // If this fails, the process gets a needless `SIGCONT`.
            let _ = fcntl(end, FcntlArg::F_SETFL(OFlag::empty()));
        }
    }
}

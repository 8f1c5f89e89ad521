//! Removes the probes if the observer stops answering, as when it gets `SIGSTOP`.
//!
//! Only closing its last descriptor ends a link, and a stopped process closes nothing. So the
//! observer does not hold its links. They wait as `SCM_RIGHTS` messages in the queue of a socket,
//! and a forked process empties that queue if an alarm goes unanswered.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use lockstep_sys::process::close_from;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, Shutdown, SockFlag,
    SockType, sockopt,
};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, setsid};
use parking_lot::Mutex;

/// An alarm is unanswered if this many checks in a row find it, each after this many milliseconds.
const CHECKS: u32 = 4;
const CHECK_MS: u16 = 10;
/// The most descriptors in one message: the kernel's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;
/// Room for the messages of about ten thousand links.
const QUEUE_BYTES: usize = 4 << 20;

/// Names the descriptors of one link in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LinkTicket(u64);

pub(super) struct LinkWatchdog {
    pid: Pid,
    /// The end into which links are sent. The watchdog reports on it that it has removed them.
    sender: OwnedFd,
    queue: OwnedFd,
    /// The last ticket that was given out, and those that have not been taken back.
    tickets: Mutex<(u64, BTreeSet<LinkTicket>)>,
}

impl LinkWatchdog {
    /// `alarms` is readable for as long as an alarm has not been read.
    pub fn spawn(alarms: BorrowedFd) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (sender, queue) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        // Without `CAP_NET_ADMIN` the queue stays short, and further links go unwatched.
        let _ = socket::setsockopt(&sender, sockopt::SndBufForce, &QUEUE_BYTES);
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe { fork() }.map(|side| match side {
            ForkResult::Parent { child } => child,
            ForkResult::Child => watch(queue.as_raw_fd(), alarms.as_raw_fd()),
        });
        mask.thread_set_mask()?;
        Ok(Self { pid: child?, sender, queue, tickets: Mutex::default() })
    }

    /// Queues a link's descriptors. They are returned if there is no room.
    pub fn hold(&self, descriptors: Vec<OwnedFd>) -> Result<LinkTicket, Vec<OwnedFd>> {
        let (last, held) = &mut *self.tickets.lock();
        *last += 1;
        if descriptors.len() > MAX_DESCRIPTORS
            || self.send(LinkTicket(*last), &descriptors).is_err()
        {
            return Err(descriptors);
        }
        held.insert(LinkTicket(*last));
        Ok(LinkTicket(*last))
    }

    /// Takes a link's descriptors back. There are none if the watchdog has closed them.
    pub fn take(&self, ticket: LinkTicket) -> Vec<OwnedFd> {
        let (_, held) = &mut *self.tickets.lock();
        // A queue can only be read from its head, so the messages before ours go round again.
        for _ in 0..held.len() {
            let Some((found, descriptors)) = self.receive() else { break };
            if found == ticket {
                held.remove(&ticket);
                return descriptors;
            }
            if self.send(found, &descriptors).is_err() {
                // That link is about to close, which the observer must learn of.
                let _ = socket::send(self.queue.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
            }
        }
        held.remove(&ticket);
        Vec::new()
    }

    /// Whether any link has been removed behind the observer's back since the last call.
    pub fn has_struck(&self) -> bool {
        let report = || socket::recv(self.sender.as_raw_fd(), &mut [0], MsgFlags::empty());
        std::iter::from_fn(|| report().ok().filter(|&length| length > 0)).count() > 0
    }

    fn send(&self, LinkTicket(number): LinkTicket, descriptors: &[OwnedFd]) -> nix::Result<usize> {
        let raw: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let (bytes, rights) = (number.to_ne_bytes(), [ControlMessage::ScmRights(&raw)]);
        let sender = self.sender.as_raw_fd();
        socket::sendmsg::<()>(
            sender,
            &[IoSlice::new(&bytes)],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )
    }

    fn receive(&self) -> Option<(LinkTicket, Vec<OwnedFd>)> {
        let (mut bytes, mut space) = ([0; 8], nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]));
        let mut buffers = [IoSliceMut::new(&mut bytes)];
        let (queue, flags) = (self.queue.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
        let message = socket::recvmsg::<()>(queue, &mut buffers, Some(&mut space), flags).ok()?;
        let ControlMessageOwned::ScmRights(raw) = message.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the kernel has just made these descriptors for us.
        let descriptors = raw.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
        Some((LinkTicket(u64::from_ne_bytes(bytes)), descriptors))
    }
}

impl AsFd for LinkWatchdog {
    /// Readable when [`has_struck`](Self::has_struck) would be true.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.as_fd()
    }
}

impl Drop for LinkWatchdog {
    fn drop(&mut self) {
        let _ = socket::shutdown(self.sender.as_raw_fd(), Shutdown::Both);
        while waitpid(self.pid, None) == Err(Errno::EINTR) {}
    }
}

/// The watchdog process. It exits when the observer's end of the socket closes.
fn watch(queue: RawFd, alarms: RawFd) -> ! {
    // A terminal stops whole process groups.
    let _ = setsid();
    let _ = prctl::set_name(c"lockstep-watch");
    // SAFETY: the child uses only the two descriptors that it moves to 0 and 1.
    let (queue, alarms) = unsafe {
        let alarms = libc::fcntl(alarms, libc::F_DUPFD, 2);
        libc::dup2(queue, 0);
        libc::dup2(alarms, 1);
        close_from(2);
        (BorrowedFd::borrow_raw(0), BorrowedFd::borrow_raw(1))
    };
    let wait = |alarm: PollFlags, timeout: PollTimeout| {
        let mut fds = [PollFd::new(queue, PollFlags::empty()), PollFd::new(alarms, alarm)];
        let _ = poll(&mut fds, timeout);
        if fds[0].any() != Some(false) {
            // SAFETY: `_exit` ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        fds[1].any() == Some(true)
    };
    let still_waits = |milliseconds: u16| {
        wait(PollFlags::empty(), milliseconds.into());
        wait(PollFlags::POLLIN, PollTimeout::ZERO)
    };
    loop {
        wait(PollFlags::POLLIN, PollTimeout::NONE);
        if !(0..CHECKS).all(|_| still_waits(CHECK_MS)) {
            continue;
        }
        // The observer can wake at any moment, so it is told both before and after. Reading a
        // message with no room for its descriptors closes them.
        let report = || socket::send(0, &[0], MsgFlags::MSG_NOSIGNAL);
        let _ = report();
        while wait(PollFlags::POLLIN, PollTimeout::ZERO)
            && socket::recv(0, &mut [0; 8], MsgFlags::empty()).is_ok_and(|length| length > 0)
        {
        }
        let _ = report();
        while still_waits(100) {}
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write, pipe};

    use super::*;

    #[test]
    fn descriptors_come_back_in_any_order_until_an_alarm_goes_unanswered() {
        let (alarms, mut alarm) = pipe().unwrap();
        let watchdog = LinkWatchdog::spawn(alarms.as_fd()).unwrap();
        let [(mut first, a), (mut second, b)] = [(); 2].map(|()| {
            let (reader, writer) = pipe().unwrap();
            (reader, watchdog.hold(vec![writer.into()]).unwrap())
        });
        std::fs::File::from(watchdog.take(b).remove(0)).write_all(b"b").unwrap();
        assert_eq!(io::read_to_string(&mut second).unwrap(), "b");
        assert!(!watchdog.has_struck());

        alarm.write_all(b"!").unwrap();
        assert_eq!(first.read(&mut [0]).unwrap(), 0, "its writer is closed");
        assert!(watchdog.has_struck() && watchdog.take(a).is_empty());
    }
}

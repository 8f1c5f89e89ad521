//! A close watch on one rank, for decisions that cannot wait for a snapshot.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use lockstep_abi::{Function, Kind, Word};
use lockstep_sys::schedstat::SchedstatFile;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::counters::clock::{RankClock, Source};

/// What a rank is doing at this instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallState {
    /// How many calls it has begun.
    pub calls: u64,
    /// The call that it is in.
    pub inside: Option<Function>,
    /// Whether the other fields tell all: one thread calls MPI, and no probe is shed.
    pub is_clear: bool,
}

/// While one exists, the rank's probes may exceed the usual budget, since they earn it back.
pub struct RankMonitor {
    clock: RankClock,
    statistics: SchedstatFile,
    /// For the PMPI library, which can wake a futex but has no descriptor of ours to write to.
    relay: Option<Arc<Relay>>,
}

struct Relay {
    bell: EventFd,
    is_done: AtomicBool,
}

impl RankMonitor {
    /// Starts to watch the rank with this process id.
    pub fn new(pid: u32, clock: &RankClock) -> io::Result<Self> {
        let relay = matches!(clock.source(), Source::Shim(_))
            .then(|| Relay::start(clock.clone()))
            .transpose()?;
        clock.set_watched(true);
        Ok(Self { clock: clock.clone(), statistics: SchedstatFile::open(pid, pid), relay })
    }

    /// Reads shared memory, and makes no system call.
    pub fn glimpse(&self) -> CallState {
        let block = self.clock.source().block();
        let is_shed = match self.clock.source() {
            Source::Probes(lease) => lease.slot.muted.iter().any(|word| word.get() != 0),
            Source::Shim(_) => false,
        };
        CallState {
            calls: block.calls.get(),
            inside: block.sole_call(),
            is_clear: !is_shed && block.threads.get() <= 1,
        }
    }

    /// Asks for [`bell`](Self::bell) to ring once, when the rank next begins a call of one of these
    /// kinds. A glimpse taken afterwards shows any call that began too early to ring it.
    pub fn arm(&self, kinds: &[Kind]) {
        self.clock.source().block().wake_on.set(kinds.iter().map(|&kind| 1 << kind as u8).sum());
        fence(Ordering::SeqCst);
    }

    /// Readable once it has rung, until [`silence`](Self::silence). Ranks can share one.
    pub fn bell(&self) -> Option<BorrowedFd<'_>> {
        match self.clock.source() {
            Source::Probes(lease) => Some(lease.wakeups().fd()),
            Source::Shim(_) => self.relay.as_ref().map(|relay| relay.bell.as_fd()),
        }
    }

    /// Makes the bell unreadable again.
    pub fn silence(&self) {
        match (self.clock.source(), &self.relay) {
            (Source::Probes(lease), _) => lease.wakeups().silence(),
            (_, Some(relay)) => _ = relay.bell.read(),
            (_, None) => {}
        }
    }

    /// How many times the rank's first thread has been given a CPU, if the kernel counts that.
    pub fn dispatches(&self) -> Option<u64> {
        Some(self.statistics.read()?.dispatches)
    }

    /// Call on parking the rank and on ending the park, so that the time is reported.
    pub fn set_parked(&self, parked: bool) {
        self.clock.set_parked(parked);
    }
}

impl Drop for RankMonitor {
    fn drop(&mut self) {
        let block = self.clock.source().block();
        block.wake_on.set(0);
        self.clock.set_parked(false);
        self.clock.set_watched(false);
        if let Some(relay) = &self.relay {
            relay.is_done.store(true, Ordering::Relaxed);
            futex(&block.calls, libc::FUTEX_WAKE, i32::MAX.cast_unsigned());
        }
    }
}

impl Relay {
    fn start(clock: RankClock) -> io::Result<Arc<Self>> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let relay = Arc::new(Self { bell, is_done: AtomicBool::new(false) });
        let own = Arc::clone(&relay);
        std::thread::Builder::new().name("bell".into()).spawn(move || {
            lockstep_sys::priority::raise();
            let calls = &clock.source().block().calls;
            let mut seen = calls.get();
            while !own.is_done.load(Ordering::Relaxed) {
                futex(calls, libc::FUTEX_WAIT, seen as u32);
                seen = calls.get();
                // It fails only if the bell is ringing already.
                let _ = own.bell.write(1);
            }
        })?;
        Ok(relay)
    }
}

/// Acts on the word's low half. A wait ends after a second, so that a missed wake is not for good.
fn futex(word: &Word, operation: i32, value: u32) {
    let timeout = libc::timespec { tv_sec: 1, tv_nsec: 0 };
    // SAFETY: the word and the timeout outlive the call, which writes to neither.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            std::ptr::from_ref(word),
            operation,
            value,
            &raw const timeout,
        )
    };
}

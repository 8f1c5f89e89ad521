//! Direct access to one rank's counters, for the time slicer. Parking decisions take microseconds
//! and cannot wait for the observer's thread.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use lockstep_abi::{CallKind, Function};
use lockstep_sys::schedstat::SchedstatFile;

use super::clock::RankClock;
use super::source::Wakeup;

/// What a rank is doing at this instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallState {
    /// How many calls the rank has begun.
    pub calls: u64,
    /// The call that the rank is in.
    pub inside: Option<Function>,
    /// Whether the other fields can be trusted: only one thread calls MPI, and no probe is shed.
    pub is_clear: bool,
}

/// Follows a rank call by call. While a monitor exists, the rank's probes may exceed the usual
/// budget, since parking saves more time than they cost.
pub struct RankMonitor {
    clock: RankClock,
    schedstat: SchedstatFile,
    wakeup: Arc<dyn Wakeup>,
}

impl RankMonitor {
    /// Starts to monitor the rank with this process id.
    pub fn new(pid: u32, clock: &RankClock) -> io::Result<Self> {
        let wakeup = Arc::clone(clock.counters()).wakeup()?;
        clock.set_monitored(true);
        Ok(Self { clock: clock.clone(), schedstat: SchedstatFile::open(pid, pid), wakeup })
    }

    /// Reads shared memory, and makes no system call.
    pub fn call_state(&self) -> CallState {
        let counters = self.clock.counters();
        let (block, is_muted) = (counters.block(), counters.is_muted());
        CallState {
            calls: block.calls.get(),
            inside: block.sole_call(),
            is_clear: !is_muted && block.threads.get() <= 1,
        }
    }

    /// Asks for one wake-up, when the rank next begins a call of one of these kinds. A call that
    /// began too early to cause it shows in the next [`call_state`](Self::call_state).
    pub fn arm(&self, kinds: &[CallKind]) {
        self.clock.counters().block().wake_on.set(kinds.iter().map(|&kind| 1 << kind as u8).sum());
        fence(Ordering::SeqCst);
    }

    /// Readable from a wake-up until [`clear_wakeup`](Self::clear_wakeup). Several ranks can share
    /// one descriptor.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Makes [`wakeup_fd`](Self::wakeup_fd) unreadable again.
    pub fn clear_wakeup(&self) {
        self.wakeup.clear();
    }

    /// How many times the rank's main thread has been given a CPU, if the kernel counts that.
    pub fn dispatches(&self) -> Option<u64> {
        Some(self.schedstat.read()?.dispatches)
    }

    /// Call when a park starts and when it ends, so that parked time is reported.
    pub fn set_parked(&self, parked: bool) {
        self.clock.set_parked(parked);
    }
}

impl Drop for RankMonitor {
    fn drop(&mut self) {
        self.clock.counters().block().wake_on.set(0);
        self.clock.set_parked(false);
        self.clock.set_monitored(false);
    }
}

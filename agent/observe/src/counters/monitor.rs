//! Direct access to one rank's counters, for the time slicer. Parking decisions take microseconds
//! and cannot wait for the observer's thread.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use lockstep_abi::{Addressee, CallKind, CallState, MessagePeer};
use lockstep_sys::schedstat::SchedstatFile;

use super::clock::RankClock;
use super::source::Wakeup;
use crate::reading::ParkingBudget;

/// Follows a rank call by call. While a monitor exists, the rank's probes have its budget.
pub struct RankMonitor {
    clock: RankClock,
    schedstat: SchedstatFile,
    wakeup: Arc<dyn Wakeup>,
}

impl RankMonitor {
    /// Starts to monitor the rank with this process id.
    pub fn new(pid: u32, clock: &RankClock, budget: ParkingBudget) -> io::Result<Self> {
        let wakeup = Arc::clone(clock.counters()).wakeup()?;
        clock.set_parking(Some(budget));
        Ok(Self { clock: clock.clone(), schedstat: SchedstatFile::open(pid, pid), wakeup })
    }

    /// Reads shared memory, and makes no system call.
    pub fn call_state(&self) -> CallState {
        let counters = self.clock.counters();
        let state = counters.block().call_state();
        // A call stays open if its function is shed while it runs.
        CallState { inside: state.inside.filter(|&it| !counters.is_muted(it)), ..state }
    }

    /// How long ago the rank began its latest call.
    pub fn call_age(&self) -> Duration {
        let (counters, block) = (self.clock.counters(), self.clock.counters().block());
        let called_at = block.called_at.get().saturating_add(block.frozen_ns.get());
        Duration::from_nanos(counters.time().saturating_sub(called_at))
    }

    /// The rank's number in its world, and those of the ranks that it has sent to, if all are known.
    pub fn traffic(&self) -> (u32, Option<BTreeSet<u32>>) {
        let (mut receivers, mut are_known) = (BTreeSet::new(), self.clock.world_rank.is_some());
        self.clock.counters().each_thread(|thread| {
            are_known &= thread.block.messages.spilled().0 == 0;
            for row in thread.block.messages.rows() {
                match Addressee::from_key(row.key) {
                    Addressee::Known(MessagePeer::World(rank), _) => drop(receivers.insert(rank)),
                    Addressee::Known(MessagePeer::Untranslated, _) => are_known = false,
                    Addressee::Known(MessagePeer::Own, _) | Addressee::Early(..) => {}
                }
            }
        });
        (self.clock.world_rank.unwrap_or(0), are_known.then_some(receivers))
    }

    /// Asks for one wake-up, when the rank next begins a call of one of these kinds. A call that
    /// began too early to cause it shows in the next [`call_state`](Self::call_state).
    pub fn arm(&self, kinds: &[CallKind]) {
        let wake_on = &self.clock.counters().block().wake_on;
        let bits = kinds.iter().map(|&kind| 1 << kind as u8).sum();
        // A needless write would take the cache line from the rank.
        if wake_on.get() != bits {
            wake_on.set(bits);
            fence(Ordering::SeqCst);
        }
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
        self.clock.set_parking(None);
    }
}

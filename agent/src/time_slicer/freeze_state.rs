//! The freeze state of one leaf. Every freeze and thaw of the leaf goes through it.

use std::io;
use std::time::Duration;

use lockstep_observe::RankClock;

use crate::freezer::Leaf;

/// Why a leaf is frozen. Each is a bit in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FreezeReason {
    /// The job is waiting for its turn.
    Slice = 1 << 0,
    /// The rank is waiting in MPI for a peer that is computing.
    Park = 1 << 1,
}

/// Keeps a leaf frozen while any reason holds, so that the end of a park cannot undo the freeze for
/// a slice, or the reverse. Dropping it thaws the leaf.
pub(super) struct FreezeState {
    leaf: Leaf,
    reasons: u8,
    /// The rank's clock, while it is stopped for this freeze.
    stopped: Option<RankClock>,
    confirmed: bool,
}

impl FreezeState {
    pub(super) fn new(leaf: Leaf) -> Self {
        Self { leaf, reasons: 0, stopped: None, confirmed: false }
    }

    /// Adds a reason, freezing the leaf if it was running. `clock` is stopped until the thaw.
    pub(super) fn hold(
        &mut self,
        reason: FreezeReason,
        clock: Option<&RankClock>,
    ) -> io::Result<()> {
        if !self.is_frozen() {
            self.leaf.set_frozen(true)?;
            self.confirmed = false;
        }
        self.reasons |= reason as u8;
        if let (Some(clock), None) = (clock, &self.stopped) {
            clock.stop();
            self.stopped = Some(clock.clone());
        }
        Ok(())
    }

    /// Removes a reason, thawing the leaf if it was the last. If the thaw fails the reason stays,
    /// so the next call tries again.
    pub(super) fn release(&mut self, reason: FreezeReason) -> io::Result<()> {
        if self.reasons == reason as u8 {
            self.thaw()?;
        }
        self.reasons &= !(reason as u8);
        Ok(())
    }

    /// Updates the state after the guardian thawed the leaf, `ago` before now.
    pub(super) fn was_thawed(&mut self, ago: Duration) -> io::Result<()> {
        if let Some(clock) = self.stopped.take() {
            clock.was_resumed(ago);
        }
        self.thaw()
    }

    pub(super) fn holds(&self, reason: FreezeReason) -> bool {
        self.reasons & reason as u8 != 0
    }

    pub(super) fn is_frozen(&self) -> bool {
        self.reasons != 0
    }

    /// Makes the next [`confirm`](Self::confirm) check again if the leaf is stopped by signal for
    /// another job's turn. Any `SIGCONT` undoes such a stop.
    pub(super) fn unconfirm(&mut self) {
        self.confirmed &= !(self.holds(FreezeReason::Slice) && self.leaf.uses_signals());
    }

    /// Returns `false` while a freeze has not taken effect. It then repeats the freeze, which the
    /// v1 freezer may need.
    pub(super) fn confirm(&mut self) -> bool {
        if self.is_frozen() && !self.confirmed {
            self.confirmed = self.leaf.has_stopped();
            if !self.confirmed {
                // An error here shows up as another failed check.
                let _ = self.leaf.set_frozen(true);
                return false;
            }
            if let Some(clock) = &self.stopped {
                clock.confirm_stop();
            }
        }
        true
    }

    fn thaw(&mut self) -> io::Result<()> {
        if let Some(clock) = self.stopped.take() {
            clock.resume();
        }
        if self.is_frozen() {
            self.leaf.set_frozen(false)?;
            self.reasons = 0;
        }
        Ok(())
    }
}

impl Drop for FreezeState {
    fn drop(&mut self) {
        // If this fails, removing the cgroup thaws the leaf, or else the guardian does.
        let _ = self.thaw();
    }
}

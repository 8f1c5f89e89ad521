//! The one writer of a leaf.

use std::io;
use std::time::Duration;

use lockstep_observe::RankClock;

use crate::freezer::Leaf;

/// Why a leaf is frozen. Each is a bit in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// It is another job's turn.
    Slice = 1 << 0,
    /// It waits in MPI for a rank that is computing.
    Park = 1 << 1,
}

/// Keeps a leaf frozen while any reason holds, so that one thaw cannot undo another's freeze.
/// Dropping it thaws.
pub(super) struct FreezeState {
    leaf: Leaf,
    reasons: u8,
    /// The rank's clock, while we keep it stopped.
    stopped: Option<RankClock>,
    confirmed: bool,
}

impl FreezeState {
    pub(super) fn new(leaf: Leaf) -> Self {
        Self { leaf, reasons: 0, stopped: None, confirmed: false }
    }

    /// Adds a reason. `clock` then stands still until the thaw.
    pub(super) fn hold(&mut self, reason: Reason, clock: Option<&RankClock>) -> io::Result<()> {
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

    /// Takes a reason away. If the thaw fails the reason stays, so the next call tries again.
    pub(super) fn release(&mut self, reason: Reason) -> io::Result<()> {
        if self.reasons == reason as u8 {
            self.thaw()?;
        }
        self.reasons &= !(reason as u8);
        Ok(())
    }

    /// Catches up with a thaw by the guardian, `ago`.
    pub(super) fn was_thawed(&mut self, ago: Duration) -> io::Result<()> {
        if let Some(clock) = self.stopped.take() {
            clock.was_resumed(ago);
        }
        self.thaw()
    }

    pub(super) fn holds(&self, reason: Reason) -> bool {
        self.reasons & reason as u8 != 0
    }

    pub(super) fn is_frozen(&self) -> bool {
        self.reasons != 0
    }

    /// Has the next [`confirm`](Self::confirm) look again at a stop by signal, for another's turn.
    pub(super) fn doubt(&mut self) {
        self.confirmed &= !(self.holds(Reason::Slice) && self.leaf.uses_signals());
    }

    /// `false` while a freeze has not taken effect. It asks again, which a v1 freezer may need.
    pub(super) fn confirm(&mut self) -> bool {
        if self.is_frozen() && !self.confirmed {
            self.confirmed = self.leaf.has_stopped();
            if !self.confirmed {
                // A failure shows as one more miss.
                let _ = self.leaf.set_frozen(true);
                return false;
            }
            self.stopped.iter().for_each(RankClock::confirm_stop);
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
        // Removing the cgroup, or the guardian, is the next line of defence.
        let _ = self.thaw();
    }
}

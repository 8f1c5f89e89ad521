//! Learns when to wake a rank just before it is needed, so that no neighbour waits for its thaw.

use std::time::Duration;

/// A rank is woken this long, and a 32nd of its wait, before the moment at which it was last needed.
const MARGIN: Duration = Duration::from_micros(120);
/// After that it runs for this long, and a 16th of its wait, whatever happens.
const REST: Duration = Duration::from_micros(400);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EarlyWake {
    /// The time from the start of a wait. It grows slowly until a wake-up comes too late.
    after: Duration,
    /// How many waits in a row have lasted far beyond it.
    long_waits: u32,
}

impl EarlyWake {
    pub fn after(&self) -> Duration {
        self.after
    }

    /// The rank has been woken early. Returns how long it must be left alone.
    pub fn on_woken(&mut self) -> Duration {
        self.after += self.after / 256;
        self.long_waits = self.long_waits.saturating_sub(1);
        REST + self.after / 16
    }

    /// The rank was still parked, or parked again, when a neighbour needed it.
    pub fn on_needed(&mut self, waited: Duration) {
        let in_time = waited.saturating_sub(MARGIN + waited / 32);
        if in_time > self.after {
            // One of these two is taken back by the next early wake-up.
            self.long_waits += 2;
            if self.long_waits > 2 {
                *self = Self { after: in_time, long_waits: 0 };
            }
        } else if in_time < self.after / 2 {
            // A program's short waits say little about its long ones.
            self.after -= self.after / 128;
        } else {
            self.after = in_time;
        }
    }
}

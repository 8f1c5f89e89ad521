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
    /// Whether the last wait, and the one before it, lasted far beyond that.
    were_long: [bool; 2],
    /// How many waits in a row have been far shorter.
    short_waits: u32,
}

impl EarlyWake {
    pub fn after(&self) -> Duration {
        self.after
    }

    /// The rank has been woken early. Returns how long it must be left alone.
    pub fn on_woken(&mut self) -> Duration {
        self.after += self.after / 256;
        (self.were_long, self.short_waits) = ([false, self.were_long[0]], 0);
        REST + self.after / 16
    }

    /// The rank was still parked, or parked again, when a neighbour needed it.
    pub fn on_needed(&mut self, waited: Duration) {
        let in_time = waited.saturating_sub(MARGIN + waited / 32);
        let (is_long, is_short) = (in_time > self.after, in_time < self.after / 2);
        self.short_waits = if is_short { self.short_waits + 1 } else { 0 };
        // One odd wait says little about the usual ones.
        let is_odd = is_long && self.were_long == [false; 2] || is_short && self.short_waits < 4;
        self.were_long[0] = is_long;
        if !is_odd {
            *self = Self { after: in_time, ..Self::default() };
        }
    }
}

//! The kernel's clocks.

use lockstep_model::Time;
use nix::time::ClockId;

/// The time on the clock by which an agent reads its plans.
pub fn now() -> Time {
    Time(ClockId::CLOCK_MONOTONIC.now().expect("Linux always has a monotonic clock").into())
}

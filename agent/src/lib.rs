//! Launches, observes and freezes the jobs of one machine.
//!
//! ```text
//!  controller ──orders──► supervisor ──plans, open leaves──► engine ──pulse──► guardian
//!             ◄──facts───     ▲                                ▲            (own process)
//!                             └────── notices ── observer ─────┘
//! ```
//!
//! The supervisor does what is slow, and the engine what must be punctual.

mod activity;
mod agent;
mod child;
pub mod daemon;
mod desk;
mod engine;
pub mod freezer;
mod guardian;
pub mod hardware;
pub mod keeper;
mod launch;
pub mod manuals;
pub mod metrics;
pub mod process;
mod questions;
mod rank_search;
mod sudo;
mod supervisor;
mod uplink;

pub use agent::{Agent, Duties, StartError};
pub use desk::Desk;
pub use guardian::{GUARDIAN_ARGUMENT, guard};
use lockstep_wire::Time;
use nix::time::ClockId;
pub use process::Sleeper;
pub use sudo::Caller;
pub use uplink::Uplink;

/// The time on the clock by which an agent reads its plans.
pub fn now() -> Time {
    Time(ClockId::CLOCK_MONOTONIC.now().expect("Linux always has a monotonic clock").into())
}

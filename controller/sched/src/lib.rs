//! Scheduling policies as pure state machines: events and the time go in; launches, plans and the
//! next deadline come out. Nothing here reads a clock or touches a process.

mod adaptive;
pub mod cluster;
pub mod farm;
mod policy;
mod rotation;
mod scheduler;

pub use adaptive::{Account, Mode};
pub use policy::{MAX_FREEZE, MIN_SLICE, Policy, SliceError};
pub use scheduler::{Action, Event, LEASE, Scheduler};

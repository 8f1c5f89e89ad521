//! Scheduling policies as pure state machines: events and the time go in; launches, plans and the
//! next deadline come out. Nothing here reads a clock or touches a process.

mod adaptive;
pub mod cluster;
pub mod farm;
mod local_queue;
mod planner;
mod policy;
mod rotation;

pub use adaptive::{AdaptiveMode, AdaptiveStats};
pub use local_queue::{LocalQueue, QueueAction, QueueEvent};
pub use planner::LEASE;
pub use policy::{MAX_FREEZE, MIN_SLICE, Policy, SliceError};

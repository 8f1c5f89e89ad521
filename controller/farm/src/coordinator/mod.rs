//! The process that the user starts. It drives the scheduler, directs the workers and keeps the
//! journal.

mod check;
mod plan;
mod progress;
mod rendezvous;
mod run;
mod workers;

pub use self::check::{FarmCheck, check};
pub use self::run::run;

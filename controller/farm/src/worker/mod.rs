//! The process that runs a farm's tasks on one node. It obeys standard input, and ends them all
//! when that closes.
//!
//! Each running task has a thread, which hands it to a `slot` or to a `crew` and waits for its end.

mod command_task;
mod context;
mod cores;
mod persistent_world;
mod serve;
mod slot;
mod variables;
mod watchdog;

pub use self::serve::serve;
pub use self::slot::serve as serve_slot;

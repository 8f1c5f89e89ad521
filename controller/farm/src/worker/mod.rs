//! The process that runs a farm's tasks on one node. It reads requests from standard input, and
//! stops all tasks when that closes.
//!
//! Each running task has a thread, which hands it to a `slot` process or, in split mode, to a
//! `persistent_world`, and waits for it to end.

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

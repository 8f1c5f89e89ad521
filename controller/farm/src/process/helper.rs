//! The processes that a farm starts from its own executable.

use std::fmt::Display;
use std::io::Write;

/// The first argument of the processes that a farm starts from its own program.
pub const HELPER_ARGUMENT: &str = "farm-helper";

/// Writes a line to standard error, which is a task's log.
pub fn log_error(message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = std::io::stderr().write_all(format!("lockstep: {message}\n").as_bytes());
}

//! The processes that a farm starts from its own executable.

use std::fmt::Display;
use std::io::Write;

/// The first argument of a helper process. The second names its role: see [`crate::helper`].
pub const HELPER_ARGUMENT: &str = "farm-helper";

/// Writes a line to standard error, which in a rank is the task's log.
pub fn log_error(message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = std::io::stderr().write_all(format!("lockstep: {message}\n").as_bytes());
}

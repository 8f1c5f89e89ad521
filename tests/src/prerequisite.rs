//! How a test says that this machine cannot run it.

use std::fmt::{self, Display};

use anyhow::Result;

#[derive(Debug)]
pub(crate) struct Missing(String);

impl Display for Missing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "needs {}", self.0)
    }
}

impl std::error::Error for Missing {}

/// Requires a prerequisite. If it is not `present`, returns the error that reports the test as
/// ignored, or fails it in a strict run.
pub fn need(present: bool, what: impl Display) -> Result<()> {
    if present { Ok(()) } else { Err(Missing(what.to_string()).into()) }
}

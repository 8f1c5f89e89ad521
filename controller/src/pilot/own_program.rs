//! The `lockstep` program, and the hidden commands by which a pilot runs it again.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// The command that a pilot's batch script ends in.
pub const SESSION_COMMAND: &str = "pilot-session";
/// The command that runs on each of a pilot's nodes.
pub const NODE_COMMAND: &str = "pilot-node";

pub fn own_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program")
}

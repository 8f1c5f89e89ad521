//! The start-up steps that the ranks of both MPI modes share.

use std::ffi::OsString;
use std::os::unix::process::parent_id;
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_launcher::pin_rank;
use lockstep_sys::process::kill_descendants;
use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;

use crate::process::cpus::CpuIds;
use crate::process::helper::log_error;

/// Takes the next argument, which is the JSON setup that the worker made for the rank.
pub fn parse_setup<T: DeserializeOwned>(words: &mut impl Iterator<Item = OsString>) -> Result<T> {
    let word = words.next().unwrap_or_default();
    serde_json::from_slice(word.as_encoded_bytes()).context("cannot parse a rank's setup")
}

/// Binds every thread of this process to the rank's core, and logs a warning if the kernel grants
/// other CPUs.
pub fn bind_rank(rank: usize, cores: &[CpuIds]) {
    if let Some(cpus) = cores.get(rank)
        && let Err(warning) = pin_rank(rank, cpus)
    {
        log_error(warning);
    }
}

/// Kills this process and its descendants when the launcher dies, which would otherwise leave the
/// ranks spinning. `PR_SET_PDEATHSIG` does not work here: it fires when the forking thread exits,
/// and launchers fork from several threads.
pub fn end_with_launcher() {
    let launcher = parent_id();
    std::thread::spawn(move || {
        while parent_id() == launcher {
            std::thread::sleep(Duration::from_millis(250));
        }
        kill_descendants(std::process::id());
        let _ = nix::sys::signal::raise(Signal::SIGKILL);
    });
}

//! `lockstep farm`: many independent tasks inside one set of cores.
//!
//! The `coordinator` drives the pure scheduler of `lockstep_sched::farm` and keeps the `journal`.
//! It sleeps between events, so it needs no core. On each node a `worker` process runs the tasks,
//! each below a `reaper`, and ends them if the coordinator goes. MPI tasks start through a
//! `launcher`, whose processes begin in `rank`. All are this same program: see [`helper`].

mod coordinator;
#[doc(hidden)]
pub mod fuzz;
mod input;
mod launcher;
pub mod mpirun;
mod options;
mod output;
mod process;
mod protocol;
mod rank;
mod worker;

use std::process::ExitCode;

pub use self::coordinator::{FarmCheck, check, run};
pub use self::input::nodefile::MAX_SLOTS;
pub use self::options::{FarmMode, FarmOptions, Warn};
pub use self::output::summary::FarmStatus;
use self::process::helper::{HELPER_ARGUMENT, log_error};

/// If a farm started this process to serve it, does so and returns the exit code. Call it first in
/// `main`, before any thread starts.
pub fn helper() -> Option<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    words.next().filter(|word| word == HELPER_ARGUMENT)?;
    let outcome = match words.next()?.to_str()? {
        "worker" => worker::serve(),
        "slot" => worker::serve_slot(),
        "launcher" => process::reaper::run_launcher(words),
        "rank" => rank::run_program(words),
        "world" => rank::serve_calls(words),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        log_error(format_args!("{error:#}"));
        ExitCode::FAILURE
    }))
}

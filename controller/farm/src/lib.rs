//! `lockstep farm`: runs many independent tasks inside one set of cores.
//!
//! The `coordinator` is the process that the user starts. It reads the `input`, drives the pure
//! scheduler of `lockstep_sched::farm`, and writes the `output`. It sleeps between events, so it
//! needs no core. On each node a `worker` process runs the tasks, and ends them if the coordinator
//! dies. MPI tasks start through `mpirun`, whose processes begin in `rank`. All of these are the
//! same executable: see [`helper`].

mod coordinator;
#[doc(hidden)]
pub mod fuzz;
mod input;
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

/// If a farm started this process as one of its helpers, runs that helper and returns its exit
/// code. Call it first in `main`, before any thread starts.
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

//! `lockstep farm`: many independent tasks inside one set of cores.
//!
//! The `coordinator` drives the pure scheduler of `lockstep_sched::farm` and keeps the `journal`.
//! It sleeps between events, so it needs no core. On each node a `worker` process runs the tasks,
//! each below a `reaper`, and ends them if the coordinator goes. MPI tasks start through a
//! `launcher`, whose processes begin in `rank`. All are this same program: see [`helper`].

mod arguments;
mod chart;
mod check;
mod commands;
mod coordinator;
#[doc(hidden)]
pub mod fuzz;
mod intake;
mod journal;
mod launcher;
pub mod mpirun;
mod nodefile;
mod nodes;
mod outdir;
mod plan;
mod program;
mod progress;
mod protocol;
mod provenance;
mod rank;
mod reaper;
mod roll_call;
mod shell;
mod signals;
mod summary;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

pub use check::{Checked, check};
pub use coordinator::run;
pub use nodefile::MAX_SLOTS;
use serde::{Deserialize, Serialize};
pub use summary::Ending;

/// The first argument of the processes that a farm starts from its own program.
const HELPER_ARGUMENT: &str = "farm-helper";

/// What a task is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// An MPI program, launched with one rank on each of its cores.
    Mpi,
    /// A shell command with some cores of one node.
    Fork,
    /// A shell command with one core.
    Onecore,
    /// A call of a library's entry point, by ranks that stay up between tasks.
    Split,
}

impl Mode {
    /// The name used in flags and in the summary.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Mpi => "mpi",
            Self::Fork => "fork",
            Self::Onecore => "onecore",
            Self::Split => "split",
        }
    }

    const fn uses_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::Split)
    }

    const fn syntax(self) -> arguments::Syntax {
        match self {
            Self::Split => arguments::Syntax::Words,
            _ => arguments::Syntax::Shell,
        }
    }
}

/// What to run, where and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// `None` chooses by looking at the program.
    pub mode: Option<Mode>,
    /// An executable, the start of a shell command, or a library.
    pub program: String,
    /// The list of tasks.
    pub commands: PathBuf,
    /// Where logs and the checkpoint go.
    pub outdir: PathBuf,
    /// `None` takes all.
    pub cores: Option<u32>,
    /// The nodes to use, if not only this one.
    pub nodefile: Option<PathBuf>,
    /// Runs a command on another node, as `ssh` does.
    pub rsh: String,
    /// `mpirun` and any flags for it. `None` finds the one that suits the program.
    pub mpirun: Option<String>,
    /// How often a failed task runs again.
    pub retries: u32,
    /// The longest that a task may run.
    pub timeout: Option<Duration>,
    /// How long a task has between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// Whether the first failure ends the farm.
    pub failure_is_fatal: bool,
    /// Whether tasks that failed in an earlier run are left as they are.
    pub skips_failed: bool,
    /// Whether the program is the one that last ran in the directory, even if it has moved.
    pub is_same_program: bool,
    /// Whether every task accepts fewer cores than it asks for.
    pub shrinks: bool,
    /// Whether tasks are confined to their cores.
    pub pins: bool,
    /// Whether the PMPI library measures MPI tasks.
    pub measures: bool,
    /// A flag that tells a task in fork mode how many cores it has.
    pub threads_arg: Option<String>,
    /// Where the progress log goes, if not to standard output.
    pub logs: Option<PathBuf>,
    /// Whether the summary goes to standard output as JSON.
    pub json: bool,
    /// Whether `mpirun` may have started a copy of this command on each core, as MPIScheduler needs.
    pub may_be_launched: bool,
}

/// Shows the user a warning. The text may quote their input.
pub type Warn<'a> = &'a dyn Fn(&str);

/// If a farm started this process to serve it, does so and returns the exit code. Call it first in
/// `main`, before any thread starts.
pub fn helper() -> Option<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    words.next().filter(|word| word == HELPER_ARGUMENT)?;
    let outcome = match words.next()?.to_str()? {
        "worker" => worker::serve(),
        "slot" => worker::serve_slot(),
        "launcher" => reaper::run_launcher(words),
        "rank" => rank::run_program(words),
        "crew" => rank::serve_calls(words),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        rank::complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    }))
}

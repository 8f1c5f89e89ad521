//! What the user asks of a farm.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a task is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FarmMode {
    /// An MPI program, launched with one rank on each of its cores.
    Mpi,
    /// A shell command with some cores of one node.
    Fork,
    /// A shell command with one core.
    Onecore,
    /// A call of a library's entry point, by ranks that stay up between tasks.
    Split,
}

impl FarmMode {
    /// The name used in flags and in the summary.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Mpi => "mpi",
            Self::Fork => "fork",
            Self::Onecore => "onecore",
            Self::Split => "split",
        }
    }

    pub(crate) const fn uses_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::Split)
    }
}

/// What to run, where and how.
#[derive(Clone, Debug)]
pub struct FarmOptions {
    /// `None` chooses by looking at the program.
    pub mode: Option<FarmMode>,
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

//! The options of a farm, as given on the command line.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The kind of task that a farm runs.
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
    /// The kind of task. `None` infers it from the program.
    pub mode: Option<FarmMode>,
    /// An executable, the start of a shell command, or a library.
    pub program: String,
    /// The commands file, which lists the tasks.
    pub commands: PathBuf,
    /// Where logs and the checkpoint go.
    pub outdir: PathBuf,
    /// How many cores to use. `None` uses all.
    pub cores: Option<u32>,
    /// A file that lists the nodes to use. Without one, only this node is used.
    pub nodefile: Option<PathBuf>,
    /// The remote shell, such as `ssh`, that starts commands on other nodes.
    pub rsh: String,
    /// `mpirun` and any flags for it. `None` finds the launcher of the program's MPI library.
    pub mpirun: Option<String>,
    /// How many more times a failed task runs.
    pub retries: u32,
    /// The longest that a task may run.
    pub timeout: Option<Duration>,
    /// How long a task has between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// Whether the first failure ends the farm.
    pub failure_is_fatal: bool,
    /// Whether to skip tasks that failed in an earlier run.
    pub skips_failed: bool,
    /// Whether to keep the results of the last program of this name, even if its path has changed.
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

/// A callback that shows the user a warning. The text may quote user input, so the callback must
/// escape control characters.
pub type Warn<'a> = &'a dyn Fn(&str);

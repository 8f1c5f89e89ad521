//! What to launch and where, in terms that hold for every launcher.

use std::ffi::OsString;
use std::path::Path;

use lockstep_model::RankFile;

/// One run of `mpirun`. Every launcher command line that Lockstep runs or prints comes from one.
#[derive(Clone, Debug)]
pub struct LaunchSpec<'a> {
    /// The programs, in the order of their ranks.
    pub programs: Vec<AppContext>,
    /// Where the ranks run.
    pub placement: RankPlacement<'a>,
    /// Which variables the launcher sends to the ranks.
    pub exports: Exports<'a>,
    /// Whether ranks share cores, and so should yield the CPU while they wait.
    pub is_oversubscribed: bool,
}

/// One of the programs that `:` separates on `mpirun`'s command line.
#[derive(Clone, Debug)]
pub struct AppContext {
    /// How many ranks run it.
    pub ranks: u32,
    /// The program and its arguments.
    pub command: Vec<OsString>,
}

/// How the launcher learns its hosts.
///
/// Only a rank file can bind ranks. Otherwise the launcher is told to bind nothing, and each rank
/// [pins itself](crate::pin_rank).
#[derive(Clone, Copy, Debug)]
pub enum RankPlacement<'a> {
    /// Ranks fill the nodes of the Lockstep job that the launcher runs in.
    JobNodes {
        /// How many nodes the job has.
        nodes: usize,
    },
    /// Each rank runs where a rank file says. This is the only placement for `srun`.
    RankFile {
        /// The file.
        file: &'a RankFile,
        /// Where the file is to be saved.
        path: &'a Path,
    },
    /// Ranks fill these hosts, whatever batch job the launcher runs in.
    Hosts {
        /// Each host with its number of ranks. A single host must be this machine.
        hosts: &'a [(String, u32)],
        /// The program that reaches other hosts, as ssh does.
        rsh_agent: &'a Path,
        /// A private directory with a short path. Launchers that share a temporary directory race
        /// to make and remove it.
        scratch: &'a Path,
    },
}

/// Which of its variables the launcher sends to the ranks.
#[derive(Clone, Copy, Debug)]
pub enum Exports<'a> {
    /// Whichever the launcher sends by default.
    Default,
    /// None: each node of a Lockstep job has the job's environment already, with its own paths.
    Nothing,
    /// Only these.
    Only(&'a [OsString]),
}

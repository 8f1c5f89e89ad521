//! The wrapper that is the parent of each of the program's ranks in mpi mode. It binds the rank to
//! its core, measures its time in MPI, and ends any processes that the rank leaves.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_launcher::RankIdentity;
use lockstep_model::Exit;
use lockstep_observe::shim::ShimListener;
use lockstep_sys::process::reap;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::measure::{RankTimes, find_shim, preload};
use super::startup::{bind_rank, end_with_launcher, parse_setup};
use crate::process::cpus::CpuIds;
use crate::process::helper::log_error;
use crate::process::{reaper, signals};

/// A task's settings, passed to each rank's wrapper as a JSON argument.
#[derive(Serialize, Deserialize)]
pub struct RankSetup {
    pub id: String,
    /// The CPUs of each rank.
    pub cores: Vec<CpuIds>,
    /// Whether ranks preload the PMPI library.
    pub is_measured: bool,
    /// The path prefix of the files to which the ranks write their times.
    pub times: PathBuf,
}

impl RankSetup {
    pub fn times_of(&self, rank: usize) -> PathBuf {
        self.times.with_added_extension(rank.to_string())
    }
}

/// The environment variables that tell a task its id and its number of cores.
pub fn task_variables(id: &str, cores: usize) -> [(&'static str, String); 2] {
    [("LOCKSTEP_TASK_ID", id.into()), ("LOCKSTEP_TASK_CORES", cores.to_string())]
}

/// The `main` of the wrapper: runs one rank of the program, and returns its exit code.
pub fn run_program(mut words: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let rank_setup: RankSetup = parse_setup(&mut words)?;
    let identity = RankIdentity::own().context("the launcher did not say which rank this is")?;
    let rank = identity.rank as usize;
    bind_rank(rank, &rank_setup.cores);

    let program = words.next().context("there is no program")?;
    let mut command = Command::new(&program);
    command.args(words).envs(task_variables(&rank_setup.id, rank_setup.cores.len()));
    let shim = find_shim(rank_setup.is_measured);
    let listener = shim.as_ref().and_then(|_| ShimListener::private().ok());
    if let (Some(shim), Some(listener)) = (&shim, &listener) {
        command.env("LD_PRELOAD", preload(shim)).env(SOCKET_VARIABLE, listener.address());
    }
    // SAFETY: the closure only calls `prctl`, which is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    // Launchers signal a rank's whole process group, so the wrapper need not forward signals. It
    // only has to survive them.
    signals::catch()?;
    end_with_launcher();
    reaper::adopt_orphans()?;
    let child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
    let exit = reaper::wait_for(child.id())?;
    // Wait for the rank's leftover processes only after a success. If the rank failed, its peers
    // may hang until the launcher sees this process exit.
    while exit == Exit::Code(0) && signals::received().is_none() && !reap(|_, _| {}) {
        std::thread::sleep(Duration::from_millis(10));
    }
    reaper::kill_rest();

    if let Some(times) = listener.and_then(|listener| listener.take_own_rank()?.whole_life()) {
        // Without this file the task has no efficiency, which is no reason to fail it.
        let _ =
            std::fs::write(rank_setup.times_of(rank), serde_json::to_vec(&RankTimes::from(times))?);
    }
    if let Exit::Signal(signal) = exit {
        log_error(format_args!("rank {rank} was ended by {}", signals::signal_name(signal.into())));
    }
    Ok(exit.code().into())
}

//! The state and helpers that all task threads of a worker share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lockstep_launcher::{AppContext, Exports, LaunchSpec, RankPlacement, find_program};
use lockstep_sys::host_name;
use tempfile::TempDir;

use super::watchdog::Watchdog;
use crate::process::helper::HELPER_ARGUMENT;
use crate::protocol::{TaskAssignment, WorkerSetup};

/// Launchers put sockets in their temporary directory, and a socket's path has 107 bytes at most.
const MAX_TMPDIR_BYTES: usize = 24;

pub struct WorkerContext {
    pub setup: WorkerSetup,
    pub own_program: PathBuf,
    /// The names of the environment variables that came from the coordinator.
    pub exported: Vec<OsString>,
    pub watchdog: Watchdog,
}

impl WorkerContext {
    /// The `mpirun` command line that starts this executable on each of a task's cores. `role` is
    /// the helper's name and its JSON argument.
    pub fn launch(
        &self,
        task: &TaskAssignment,
        scratch: &Path,
        role: [&str; 2],
    ) -> Result<Vec<OsString>> {
        let launcher = self.setup.launcher.as_ref().context("there is no launcher")?;
        // A launcher recognises its own node only by the host name. The node file may have an
        // alias.
        let mut hosts = task.hosts.clone();
        if task.cores_here > 0 {
            hosts[0].0 = host_name();
        }
        // Hydra does not search the `PATH` for its rsh agent.
        let rsh = Path::new(&self.setup.rsh);
        let rsh_agent = &find_program(rsh.as_os_str(), "".as_ref()).unwrap_or(rsh.into());
        let mut command = vec![self.own_program.clone().into(), HELPER_ARGUMENT.into()];
        command.extend(role.map(Into::into));
        let mpirun = launcher.command(&LaunchSpec {
            programs: vec![AppContext {
                ranks: hosts.iter().map(|(_, ranks)| ranks).sum(),
                command,
            }],
            placement: RankPlacement::Hosts { hosts: &hosts, rsh_agent, scratch },
            exports: if hosts.len() > 1 { Exports::Only(&self.exported) } else { Exports::Default },
            is_oversubscribed: task.cores.iter().any(Vec::is_empty),
        })?;
        // A launch on named hosts sets no environment variables, so the arguments lose nothing.
        Ok([mpirun.get_program()].into_iter().chain(mpirun.get_args()).map(Into::into).collect())
    }
}

pub fn scratch_directory() -> Result<TempDir> {
    let usual = std::env::temp_dir();
    let is_short = usual.as_os_str().len() <= MAX_TMPDIR_BYTES && usual.is_absolute();
    let parent = if is_short { usual } else { "/tmp".into() };
    TempDir::with_prefix_in("farm", &parent)
        .with_context(|| format!("cannot make a directory in {}", parent.display()))
}

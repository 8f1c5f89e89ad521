//! Starts and ends a pilot's child processes.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use lockstep_launcher::variables::{is_srun_setting, marks_batch_job};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// How long a process may take to end when asked.
pub const STOP_PATIENCE: Duration = Duration::from_secs(10);
pub const POLL: Duration = Duration::from_millis(50);

/// A child that does not see the batch system, hears no Ctrl-C, and does not outlive us.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, value) in std::env::vars_os() {
        if marks_batch_job(&name) || is_srun_setting(&name, &value) {
            command.env_remove(name);
        }
    }
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
    command.process_group(0).stdin(Stdio::null());
    command
}

/// Asks a child of [`command`] to end, and in time makes it.
pub async fn terminate(child: &mut Child) {
    // It has no id once it is reaped, so no stranger is signalled.
    if let Some(pid) = child.id() {
        let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
    }
    if timeout(STOP_PATIENCE, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}

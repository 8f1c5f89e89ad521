//! Starts and ends a pilot's child processes.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use lockstep_launcher::variables::{is_srun_setting, marks_batch_job};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// How long a process may take to exit after SIGTERM.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to check whether a process has started or exited.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A command without the batch system's variables. It runs in its own process group, so Ctrl-C does
/// not reach it, and gets SIGTERM when this process dies.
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

/// Sends a child SIGTERM, and SIGKILL if it has not exited in time.
pub async fn terminate(child: &mut Child) {
    // A reaped child has no id, so a process that has reused the id cannot be signalled.
    if let Some(pid) = child.id() {
        let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
    }
    if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}

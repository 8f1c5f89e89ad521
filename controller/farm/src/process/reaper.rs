//! Keeps track of all the processes of a task.
//!
//! A process can leave its process group and its session, but it stays a descendant of a subreaper
//! (`PR_SET_CHILD_SUBREAPER`). So each task runs below a subreaper, which knows when the task's
//! last process has ended. This needs no privilege.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_model::Exit;
use lockstep_sys::process::{family, kill_descendants, reap, reap_next};

use super::signals;

/// Processes that outlive a task's command by more than this are mentioned in its log.
const QUIET_WAIT: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(2);

/// Makes this process a subreaper: orphans below it become its children.
pub fn adopt_orphans() -> nix::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)
}

/// Waits for one child to end, and reaps any orphans that end meanwhile.
pub fn wait_for(child: u32) -> Result<Exit> {
    let ended = std::iter::from_fn(reap_next).find(|&(pid, _)| pid == child);
    Ok(ended.context("the task's exit status is lost")?.1)
}

/// Waits until no descendant is left. If that takes long, calls `say` once with a note for the
/// task's log.
pub fn wait_for_rest(say: impl FnOnce(&str)) {
    let began = Instant::now();
    while !reap(|_, _| {}) {
        if began.elapsed() > QUIET_WAIT {
            let left = family(std::process::id());
            let first = left.get(1).map(|it| format!(", such as {:?} ({})", it.comm, it.pid));
            say(&format!(
                "the command has ended; waiting for the processes that it left{}",
                first.unwrap_or_default()
            ));
            while reap_next().is_some() {}
            return;
        }
        sleep(POLL);
    }
}

/// Kills and reaps every descendant. Loops, because a process can fork while it is being killed.
pub fn kill_rest() {
    while !reap(|_, _| {}) {
        kill_descendants(std::process::id());
        sleep(POLL);
    }
}

/// The `main` of the subreaper above a persistent world's `mpirun`. When `mpirun` ends, it kills
/// whatever is left and exits with `mpirun`'s code.
pub fn run_launcher(mut words: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    adopt_orphans()?;
    signals::pass_to_parent()?;
    let program = words.next().context("there is no launcher")?;
    let launcher = Command::new(&program).args(words).process_group(0).spawn();
    let exit = wait_for(launcher.with_context(|| format!("cannot run {program:?}"))?.id())?;
    kill_rest();
    Ok(exit.code().into())
}

//! What one test owns: a directory, a deadline and its processes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use tempfile::TempDir;

use crate::command::Cmd;
use crate::deadline::{Deadline, scaled};
use crate::host;
use crate::process::{CommandLog, Output, TestProcess};

/// One test's environment. Dropping it ends every process that the test started.
pub struct Rig {
    dir: TempDir,
    deadline: Deadline,
    started: Mutex<Vec<CommandLog>>,
    /// The number of commands started, which names the next command's log files.
    logs: AtomicUsize,
}

impl Rig {
    pub(crate) fn new() -> Result<Self> {
        // Launchers start new sessions, and Lockstep's guardian outlives its parent. As a subreaper
        // this process stays their ancestor, which is how it tells them from other processes.
        nix::sys::prctl::set_child_subreaper(true)?;
        let dir = TempDir::with_prefix("lockstep-")?;
        fs::create_dir(dir.path().join("logs"))?;
        let deadline = Deadline::new();
        Ok(Self { dir, deadline, started: Mutex::default(), logs: AtomicUsize::new(0) })
    }

    /// A path in the scratch directory, which is every command's working directory.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Reads a file in the scratch directory.
    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path(name)).with_context(|| format!("reading {name}"))
    }

    /// Gives the scratch directory to `user`.
    pub(crate) fn open_to(&self, user: u32) -> Result<()> {
        fs::set_permissions(self.dir.path(), Permissions::from_mode(0o755))?;
        Ok(std::os::unix::fs::chown(self.dir.path(), Some(user), Some(user))?)
    }

    /// Starts a command in a session of its own.
    pub fn spawn(&self, command: &Cmd) -> Result<TestProcess<'_>> {
        let mut started = self.started();
        let logs = self.path(format!("logs/{}", self.logs.fetch_add(1, Ordering::Relaxed)));
        let process = TestProcess::start(command, self.dir.path(), logs, &self.deadline)?;
        started.push(process.record.clone());
        Ok(process)
    }

    /// Runs a command to its end.
    pub fn run(&self, command: &Cmd) -> Result<Output> {
        self.spawn(command)?.wait()
    }

    /// Tries until `attempt` succeeds. Gives its last error if it never does.
    pub fn eventually<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.deadline.eventually(attempt)
    }

    /// Waits until `holds` returns `true`.
    #[track_caller]
    pub fn until(&self, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        let place = std::panic::Location::caller();
        self.eventually(|| {
            holds()?.then_some(()).with_context(|| format!("it never held at {place}"))
        })
    }

    /// Checks that no process of the test remains, and no cgroup that one of them made.
    pub fn ensure_nothing_left(&self) -> Result<()> {
        self.eventually(|| {
            let processes: Vec<_> = host::descendants().into_iter().map(host::describe).collect();
            ensure!(processes.is_empty(), "processes are left: {processes:#?}");
            let cgroups = self.cgroups();
            ensure!(cgroups.is_empty(), "cgroups are left: {cgroups:?}");
            Ok(())
        })
    }

    /// Lets a test run for any length of time: renews the deadline, reaps orphans, and forgets the
    /// commands that have left nothing behind, since their process ids will be reused.
    pub fn renew(&self) -> Result<()> {
        self.ensure_nothing_panicked()?;
        self.deadline.renew();
        reap_all();
        let living = host::descendants();
        let is_over = |record: &mut CommandLog| {
            !living.contains(&record.pid) && host::cgroups_made_by(record.pid).next().is_none()
        };
        for record in self.started().extract_if(.., is_over) {
            record.remove_logs();
        }
        Ok(())
    }

    pub(crate) fn ensure_nothing_panicked(&self) -> Result<()> {
        for record in self.started().iter() {
            ensure!(!record.stderr().contains("panicked at"), "panic in {}", record.command);
        }
        Ok(())
    }

    /// The failure report: the last commands with the end of their output, and the processes still
    /// running.
    pub(crate) fn transcript(&self) -> String {
        let started = self.started();
        let last = started[started.len().saturating_sub(10)..].iter().map(CommandLog::excerpt);
        let running =
            host::descendants().into_iter().map(|pid| format!("[runs] {}\n", host::describe(pid)));
        last.chain(running).collect()
    }

    /// The topmost cgroups that the test's commands have made.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        self.started().iter().flat_map(|record| host::cgroups_made_by(record.pid)).collect()
    }

    fn started(&self) -> MutexGuard<'_, Vec<CommandLog>> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let deadline = Instant::now() + scaled(Duration::from_secs(10));
        while Instant::now() < deadline {
            for pid in host::descendants() {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let cgroups = self.cgroups();
            for cgroup in &cgroups {
                host::thaw_and_remove(cgroup);
            }
            if reap_all() && cgroups.is_empty() {
                return;
            }
            sleep(Duration::from_millis(10));
        }
        eprintln!("could not clean up: {:?} {:?}", host::descendants(), self.cgroups());
    }
}

/// Reaps the children that have ended. Returns whether none is left.
fn reap_all() -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return false,
            Ok(_) => {}
            Err(_) => return true,
        }
    }
}

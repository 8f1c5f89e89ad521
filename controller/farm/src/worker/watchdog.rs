//! Ends tasks that time out or are stopped: SIGTERM first, and SIGKILL after a grace period.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lockstep_sys::process::{family, kill_descendants};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::protocol::TaskEnd;

#[derive(Default)]
struct WatchedTask {
    /// The pid of the [reaper](crate::process::reaper) above the task's processes.
    reaper: Option<u32>,
    /// The process groups that have been sent SIGTERM. A second one would make `mpirun` skip its
    /// clean-up.
    terminated: HashSet<i32>,
    deadline: Option<Instant>,
    kill_at: Option<Instant>,
    /// Why the watchdog is ending the task, if it is.
    end: Option<TaskEnd>,
}

impl WatchedTask {
    /// Sends SIGTERM to the process groups of the command and of any orphans. A launcher forwards
    /// it to its ranks.
    fn terminate(&mut self) {
        let Some(reaper) = self.reaper else { return };
        let own = reaper.cast_signed();
        // Skip the reaper's own group, which a child is in only between `fork` and `exec`.
        for child in family(reaper).iter().filter(|it| it.ppid == own && it.pgrp != own) {
            if self.terminated.insert(child.pgrp) {
                // The group may have just ended.
                let _ = killpg(Pid::from_raw(child.pgrp), Signal::SIGTERM);
            }
        }
    }

    fn stop(&mut self, end: TaskEnd, grace: Duration) {
        self.end.get_or_insert(end);
        self.terminate();
        self.kill_within(grace);
    }

    fn kill_within(&mut self, time: Duration) {
        self.kill_at = self.kill_at.into_iter().chain(Instant::now().checked_add(time)).min();
    }
}

pub struct Watchdog {
    timeout: Option<Duration>,
    tasks: Mutex<HashMap<u32, WatchedTask>>,
}

impl Watchdog {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, tasks: Mutex::default() }
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<u32, WatchedTask>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, task: u32, change: impl FnOnce(&mut WatchedTask)) {
        if let Some(watched) = self.tasks().get_mut(&task) {
            change(watched);
        }
    }

    pub fn admit(&self, task: u32) {
        self.tasks().insert(task, WatchedTask::default());
    }

    /// Sets the reaper of a task. The caller must not reap that process until it is detached, or
    /// its pid could be reused.
    pub fn attach(&self, task: u32, reaper: u32) {
        self.change(task, |watched| {
            watched.reaper = Some(reaper);
            if watched.end.is_none() {
                watched.kill_at = None;
            }
        });
    }

    /// Releases a task's reaper, which may then serve other tasks. `false` if the watchdog was
    /// ending the task.
    pub fn detach(&self, task: u32) -> bool {
        let mut tasks = self.tasks();
        let Some(watched) = tasks.get_mut(&task) else { return false };
        (watched.reaper, watched.deadline) = (None, None);
        watched.end.is_none()
    }

    pub fn start_clock(&self, task: u32) {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.change(task, |watched| watched.deadline = deadline);
    }

    /// Kills the task's processes after `time`, unless `attach` is called first. For a launcher
    /// that should start or exit by itself.
    pub fn kill_within(&self, task: u32, time: Duration) {
        self.change(task, |watched| {
            watched.deadline = None;
            watched.kill_within(time);
        });
    }

    /// Forgets a task, and returns why the watchdog ended it, if it did.
    pub fn release(&self, task: u32) -> Option<TaskEnd> {
        self.tasks().remove(&task)?.end
    }

    pub fn is_stopped(&self, task: u32) -> bool {
        self.tasks().get(&task).is_some_and(|watched| watched.end.is_some())
    }

    pub fn is_idle(&self) -> bool {
        self.tasks().is_empty()
    }

    pub fn stop(&self, task: u32, grace: Duration) {
        self.change(task, |watched| watched.stop(TaskEnd::Stopped, grace));
    }

    pub fn stop_all(&self, grace: Duration) {
        for watched in self.tasks().values_mut() {
            watched.stop(TaskEnd::Stopped, grace);
        }
    }

    pub fn postpone(&self, time: Duration) {
        for watched in self.tasks().values_mut() {
            watched.deadline = watched.deadline.and_then(|deadline| deadline.checked_add(time));
        }
    }

    /// Sends the signals that are due.
    pub fn enforce(&self, grace: Duration) {
        let now = Instant::now();
        for watched in self.tasks().values_mut() {
            if watched.kill_at.is_some_and(|time| time <= now) {
                if let Some(reaper) = watched.reaper {
                    kill_descendants(reaper);
                }
            } else if watched.end.is_some() {
                watched.terminate();
            } else if watched.deadline.is_some_and(|time| time <= now) {
                watched.stop(TaskEnd::TimedOut, grace);
            }
        }
    }
}

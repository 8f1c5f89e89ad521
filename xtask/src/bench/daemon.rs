//! A background process that is stopped even if its benchmark fails.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::shell::display;

const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Daemon {
    child: Child,
    name: String,
    log: PathBuf,
}

impl Daemon {
    /// Starts `command`, with all its output going to `log`.
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let (name, file) = (display(command), File::create(&log)?);
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start `{name}`"))?, name, log })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The processor time of all of the process's threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(ClockId::pid_cpu_clock_id(self.pid())?.now()?.into())
    }

    /// One of the memory sizes in the process's `/proc/PID/status`.
    pub fn megabytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        let kib = line.with_context(|| format!("`{}` has ended", self.name))?;
        Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until `check` finds something in the process's log.
    pub fn wait_for<T>(&mut self, check: impl Fn(&str) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(found) = check(&self.log()) {
                return Ok(found);
            }
            if let Some(status) = self.child.try_wait()? {
                bail!("`{}` ended early ({status})\n{}", self.name, self.log().trim());
            }
            ensure!(start.elapsed() < TIMEOUT, "`{}` never got ready", self.name);
            sleep(Duration::from_millis(20));
        }
    }

    /// Waits for a process that ends by itself, and must succeed.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), "`{}` failed ({status})\n{}", self.name, self.log().trim());
        Ok(())
    }

    /// Sends a signal, and returns how long the process took to end.
    pub fn stop(&mut self, signal: Signal) -> Result<Duration> {
        let start = Instant::now();
        // Do not signal a process that has been reaped, since its pid may have been reused.
        if self.child.try_wait()?.is_none() {
            kill(self.pid(), signal)?;
        }
        while self.child.try_wait()?.is_none() {
            if start.elapsed() > TIMEOUT {
                self.child.kill()?;
            }
            sleep(Duration::from_millis(2));
        }
        Ok(start.elapsed())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.stop(Signal::SIGTERM);
    }
}

//! A command that was started, and what it printed.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, setsid};

use crate::command::Cmd;
use crate::deadline::Deadline;

/// A started command and its log files. Output goes to files because a pipe could fill up, or be
/// held open by a process that outlives its parent.
#[derive(Clone)]
pub(crate) struct CommandLog {
    pub(crate) command: Cmd,
    pub(crate) pid: Pid,
    logs: PathBuf,
}

impl CommandLog {
    fn log(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.with_extension(stream)).unwrap_or_default())
            .into_owned()
    }

    pub(crate) fn stderr(&self) -> String {
        self.log("err")
    }

    pub(crate) fn remove_logs(&self) {
        for stream in ["out", "err"] {
            let _ = fs::remove_file(self.logs.with_extension(stream));
        }
    }

    pub(crate) fn excerpt(&self) -> String {
        let mut text = format!("[{}] $ {}\n", self.pid, self.command);
        for stream in ["out", "err"] {
            let log = self.log(stream);
            for line in log.lines().skip(log.lines().count().saturating_sub(25)) {
                text += &format!("  {stream}| {line}\n");
            }
        }
        text
    }
}

/// A process of the test. It may be left running: the [`Rig`](crate::Rig) ends it.
pub struct TestProcess<'rig> {
    deadline: &'rig Deadline,
    child: Child,
    pub(crate) record: CommandLog,
}

impl<'rig> TestProcess<'rig> {
    pub(crate) fn start(
        command: &Cmd,
        directory: &Path,
        logs: PathBuf,
        deadline: &'rig Deadline,
    ) -> Result<Self> {
        let (program, arguments) = command.0.split_first().context("an empty command")?;
        let mut builder = Command::new(program);
        builder
            .args(arguments)
            .current_dir(directory)
            // Cargo points this at its build directory, which would hide a product that needs it.
            .env_remove("LD_LIBRARY_PATH")
            // The tests may themselves run under sudo, but their commands must run as root, not as
            // sudo's caller.
            .env_remove("SUDO_UID")
            .stdin(Stdio::null())
            .stdout(File::create(logs.with_extension("out"))?)
            .stderr(File::create(logs.with_extension("err"))?);
        // SAFETY: `setsid` is async-signal-safe, and the closure does nothing else.
        unsafe { builder.pre_exec(|| Ok(setsid().map(drop)?)) };
        let child = builder.spawn().with_context(|| format!("starting {command}"))?;
        let pid = Pid::from_raw(child.id().cast_signed());
        Ok(Self { deadline, child, record: CommandLog { command: command.clone(), pid, logs } })
    }

    /// The process id.
    pub fn pid(&self) -> Pid {
        self.record.pid
    }

    /// Sends a signal to this process only.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// Sends `SIGINT` to the process group, as Ctrl-C in a terminal does.
    pub fn press_ctrl_c(&self) -> Result<()> {
        Ok(killpg(self.pid(), Signal::SIGINT)?)
    }

    /// What the process has written to standard error so far.
    pub fn stderr(&self) -> String {
        self.record.stderr()
    }

    /// Waits for the process to log `marker` followed by a loopback address, and returns the
    /// address.
    pub fn logged_address(&mut self, marker: &str) -> Result<String> {
        self.deadline.eventually(|| {
            if let Some(status) = self.child.try_wait()? {
                return Ok(Err(anyhow::anyhow!("the server ended with {status}")));
            }
            self.address_after(marker).map(Ok)
        })?
    }

    pub(crate) fn address_after(&self, marker: &str) -> Result<String> {
        let log = self.stderr();
        let rest = log.split_once(&format!("{marker}127.0.0.1:")).context("not listening")?.1;
        let (port, _) = rest.split_once(|c: char| !c.is_ascii_digit()).context("no port")?;
        Ok(format!("127.0.0.1:{port}"))
    }

    /// Waits for the process to end.
    pub fn wait(mut self) -> Result<Output> {
        let status = self.deadline.eventually(|| {
            self.child.try_wait()?.with_context(|| format!("{} still runs", self.pid()))
        })?;
        Ok(Output { status, stdout: self.record.log("out"), stderr: self.stderr() })
    }
}

/// How a process ended.
#[derive(Debug)]
pub struct Output {
    status: ExitStatus,
    /// The process's standard output.
    pub stdout: String,
    /// The process's standard error.
    pub stderr: String,
}

impl Output {
    /// The exit code as a shell gives it.
    pub fn code(&self) -> i32 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(-1)
    }

    /// Checks that the process exited with this code, and not by a signal.
    pub fn exited(self, code: i32) -> Result<Self> {
        ensure!(self.status.code() == Some(code), "expected exit code {code}, got {}", self.status);
        Ok(self)
    }

    /// Checks that the process exited with 0.
    pub fn succeeded(self) -> Result<Self> {
        self.exited(0)
    }

    /// Checks that the process exited with an error code, and not by a signal or a panic.
    pub fn failed(self) -> Result<Self> {
        let failed = self.status.code().is_some_and(|code| code != 0 && code != 101);
        ensure!(failed, "expected a clean failure, got {}", self.status);
        Ok(self)
    }

    /// Checks that standard error has one of these phrases, ignoring case and line breaks.
    pub fn said(self, any_of: &[&str]) -> Result<Self> {
        let text = self.stderr.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let found = any_of.iter().any(|phrase| text.contains(&phrase.to_lowercase()));
        ensure!(found, "standard error says none of {any_of:?}");
        Ok(self)
    }
}

//! A slot process: the [subreaper](crate::process::reaper) that runs one task after another for a
//! worker.
//!
//! It stays up between tasks, since starting a new one for each would halve the rate of small
//! tasks.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use lockstep_model::Exit;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use crate::output::directory::{Outdir, cannot_write, open_log};
use crate::process::cpus::{CpuIds, bind_thread};
use crate::process::helper::HELPER_ARGUMENT;
use crate::process::{reaper, shell, signals};
use crate::protocol::{TaskEnd, receive, send};

/// A worker's request to a slot process, to run one attempt at a task.
#[derive(Serialize, Deserialize)]
pub struct SlotRequest {
    pub outdir: Outdir,
    pub id: String,
    pub attempt: u32,
    pub cpus: CpuIds,
    /// In mpi mode, the `mpirun` command line that goes before the program.
    pub prefix: Vec<OsString>,
    /// The program and its arguments, as shell text.
    pub line: String,
    pub variables: Vec<(String, String)>,
}

/// The worker's handle on a slot process.
pub struct SlotProcess {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl SlotProcess {
    pub fn start(own_program: &Path) -> Result<Self> {
        let mut command = Command::new(own_program);
        command.args([HELPER_ARGUMENT, "slot"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process =
            command.process_group(0).spawn().context("cannot start a slot process")?;
        let answers =
            BufReader::new(process.stdout.take().context("the slot process has no pipe")?);
        Ok(Self { process, answers })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Runs a task, and returns once none of its processes is left.
    pub fn run(&mut self, run: &SlotRequest) -> Result<TaskEnd> {
        const KILLED: &str = "the parent process of a task was killed";
        send(self.process.stdin.as_mut().context(KILLED)?, run).context(KILLED)?;
        receive(&mut self.answers)?.context(KILLED)
    }
}

impl Drop for SlotProcess {
    fn drop(&mut self) {
        // `wait` first closes the process's input, which makes it exit.
        let _ = self.process.wait();
    }
}

/// The `main` of a slot's process.
pub fn serve() -> Result<ExitCode> {
    reaper::adopt_orphans()?;
    signals::pass_to_parent()?;
    std::thread::spawn(end_with_worker);
    let (mut runs, mut pinned) = (io::stdin().lock(), CpuIds::new());
    while let Some(run) = receive::<SlotRequest>(&mut runs)? {
        let end = pin_to(&run.cpus, &mut pinned).and_then(|()| run_marked(&run));
        send(io::stdout(), &end.unwrap_or_else(|error| TaskEnd::Broken(format!("{error:#}"))))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Kills the task and exits when standard input closes, as it does if the worker is killed.
fn end_with_worker() {
    let input = io::stdin();
    // With no events requested, `poll` returns only on a hang-up.
    while poll(&mut [PollFd::new(input.as_fd(), PollFlags::empty())], PollTimeout::NONE).is_err() {}
    reaper::kill_rest();
    std::process::exit(0);
}

/// Binds this process to `cpus`, so that the task is bound from its first instruction.
fn pin_to(cpus: &CpuIds, pinned: &mut CpuIds) -> Result<()> {
    if cpus != pinned {
        bind_thread(cpus)?;
        pinned.clone_from(cpus);
    }
    Ok(())
}

/// Runs a task, with its marker file in `running_jobs` for as long as it runs.
fn run_marked(run: &SlotRequest) -> Result<TaskEnd> {
    if run.attempt == 1 {
        run.outdir.set_logs_aside(&run.id)?;
    }
    let [out, err] = run.outdir.logs(&run.id);
    let logs = [open_log(&out, run.attempt)?, open_log(&err, run.attempt)?];
    let marker = run.outdir.running().join(&run.id);
    let mut note = out.into_os_string().into_encoded_bytes();
    note.push(b'\n');
    fs::write(&marker, note).with_context(|| cannot_write(&marker))?;
    let end = run_logged(run, &logs);
    // Ignore a failure: the task itself may have removed the marker.
    let _ = fs::remove_file(marker);
    end
}

fn run_logged(run: &SlotRequest, [out, err]: &[File; 2]) -> Result<TaskEnd> {
    let spawn = |mut command: Command| -> io::Result<Child> {
        command.envs(run.variables.iter().map(|(name, value)| (name, value)));
        command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(err.try_clone()?);
        command.process_group(0).spawn()
    };
    let mut spawned = Err(io::ErrorKind::NotFound.into());
    for command in shell::commands(&run.prefix, &run.line) {
        spawned = spawn(command);
        if spawned.is_ok() {
            break;
        }
    }
    let mut log = err;
    let exit = match spawned {
        Ok(command) => reaper::wait_for(command.id())?,
        Err(error) => {
            writeln!(log, "lockstep: cannot start the task: {error}")?;
            Exit::Code(126)
        }
    };
    reaper::wait_for_rest(|note| drop(writeln!(log, "lockstep: {note}")));
    Ok(match exit {
        Exit::Code(code) => TaskEnd::Exited(code.into()),
        Exit::Signal(signal) => TaskEnd::Signalled(signal.into()),
    })
}

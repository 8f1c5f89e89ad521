//! Split mode. A *crew* is an MPI world that stays up and makes one call after another.
//!
//! Each running task has a crew to itself, so a crash or a timeout takes no other task with it. An
//! idle crew holds no cores: its ranks move to those of the next task of its size.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use lockstep_sys::process::kill_descendants;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::context::{WorkerContext, efficiency, scratch_directory};
use super::variables;
use crate::output::directory::{cannot_write, open_log};
use crate::process::helper::HELPER_ARGUMENT;
use crate::process::host::pin;
use crate::protocol::{Assignment, End, TaskResult, send};
use crate::rank::{Call, Enlistment, Return};

/// How long a launcher has to leave once its ranks have.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// How long a crew has to start.
const START_PATIENCE: Duration = Duration::from_secs(300);
/// Idle ranks cost memory, so a node keeps only this many for each of its cores.
const IDLE_RANKS_A_CORE: usize = 4;

struct Crew {
    hosts: Vec<(String, u32)>,
    ranks_here: usize,
    /// The [reaper](crate::process::reaper) above the launcher, which ends as that does.
    launcher: Child,
    /// To rank 0, which leaves with the others when this closes.
    socket: BufReader<UnixStream>,
    /// What the launcher prints, and the ranks outside calls.
    output: File,
    _scratch: TempDir,
}

/// The idle crews, the latest last.
pub struct Crews {
    idle: Mutex<Vec<Crew>>,
    most_ranks: usize,
}

impl Crews {
    pub fn new(cores: usize) -> Self {
        Self { idle: Mutex::default(), most_ranks: cores * IDLE_RANKS_A_CORE }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Crew>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, hosts: &[(String, u32)]) -> Option<Crew> {
        let mut idle = self.idle();
        idle.retain_mut(|crew| crew.hosts != hosts || matches!(crew.launcher.try_wait(), Ok(None)));
        let latest = idle.iter().rposition(|crew| crew.hosts == hosts)?;
        Some(idle.remove(latest))
    }

    fn dismiss_beyond(&self, most_ranks: usize) {
        let mut idle = self.idle();
        let mut ranks = 0;
        let kept = idle.iter().rev().take_while(|crew| {
            ranks += crew.ranks_here.max(1);
            ranks <= most_ranks
        });
        let surplus = idle.len() - kept.count();
        let surplus: Vec<Crew> = idle.drain(..surplus).collect();
        drop(idle);
        // Side by side, since each takes a while to finalize.
        surplus.iter().for_each(Crew::hang_up);
    }

    pub fn dismiss_all(&self) {
        self.dismiss_beyond(0);
    }
}

impl Crew {
    /// `None` if the task was stopped meanwhile.
    fn launch(worker: &WorkerContext, task: &Assignment) -> Result<Option<Self>> {
        let (setup, scratch) = (&worker.setup, scratch_directory()?);
        let enlistment = Enlistment {
            socket: (task.cores_here > 0).then(|| scratch.path().join("crew")),
            library: setup.program.clone().into(),
            mpi: setup.launcher.iter().flat_map(|launcher| launcher.libraries()).collect(),
            shim: setup.shim.clone(),
        };
        let listener = enlistment.socket.as_ref().map(UnixListener::bind).transpose()?;
        let role = ["crew", &serde_json::to_string(&enlistment)?];
        let words = worker.launch(task, scratch.path(), role)?;
        let mut output = tempfile::tempfile_in(&scratch)?;
        // The launcher starts on this thread's CPUs.
        let cpus = task.cpus_here();
        pin(nix::unistd::gettid(), &cpus)
            .with_context(|| format!("cannot run on CPUs {cpus:?}"))?;
        let mut command = Command::new(&worker.own_program);
        command.args([HELPER_ARGUMENT, "launcher"]).args(words).envs(variables::thread_limits(1));
        command.process_group(0).stderr(output.try_clone()?);
        let (ours, theirs) = UnixStream::pair()?;
        match listener {
            Some(_) => command.stdin(Stdio::null()).stdout(output.try_clone()?),
            None => command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)),
        };
        let mut launcher = command.spawn().context("cannot start a process")?;
        drop(command);
        worker.watch.attach(task.task, launcher.id());
        worker.watch.kill_within(task.task, START_PATIENCE);

        let socket = match listener {
            Some(listener) => accept(&listener, &launcher)?,
            None => Some(ours),
        };
        if let Some(mut socket) = socket.map(BufReader::new)
            && answer(&mut socket).is_some()
        {
            let (hosts, ranks_here) = (task.hosts.clone(), task.cores_here);
            return Ok(Some(Self {
                hosts,
                ranks_here,
                launcher,
                socket,
                output,
                _scratch: scratch,
            }));
        }
        let status = wait_for_end(worker, task, &mut launcher)?;
        if worker.watch.is_stopped(task.task) {
            return Ok(None);
        }
        output.rewind()?;
        let said = io::read_to_string(output).unwrap_or_default();
        let cause = match said.lines().find_map(|line| line.strip_prefix("lockstep: ")) {
            Some(ours) => ours.into(),
            None => said.split_whitespace().take(100).collect::<Vec<_>>().join(" "),
        };
        Err(anyhow!("the ranks did not start ({status}): {cause}"))
    }

    fn call(&mut self, call: &Call) -> Option<Vec<Return>> {
        send(self.socket.get_ref(), call).ok()?;
        answer(&mut self.socket)
    }

    fn hang_up(&self) {
        // It fails only if the ranks have gone already.
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
    }
}

/// Whether a child has ended. It is not collected, since the watch may still use its id.
fn has_ended(child: &Child) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
    waitid(Id::Pid(Pid::from_raw(child.id().cast_signed())), flags) != Ok(WaitStatus::StillAlive)
}

/// Waits for a launcher that should be leaving, and has it killed if it does not.
fn wait_for_end(
    worker: &WorkerContext,
    task: &Assignment,
    launcher: &mut Child,
) -> io::Result<ExitStatus> {
    worker.watch.attach(task.task, launcher.id());
    worker.watch.kill_within(task.task, EXIT_PATIENCE);
    while !has_ended(launcher) {
        std::thread::sleep(Duration::from_millis(2));
    }
    worker.watch.detach(task.task);
    launcher.wait()
}

/// `None` if the launcher ends first.
fn accept(listener: &UnixListener, launcher: &Child) -> io::Result<Option<UnixStream>> {
    while !has_ended(launcher) {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 50_u8) == Ok(1) {
            return listener.accept().map(|(socket, _)| Some(socket));
        }
    }
    Ok(None)
}

/// The next answer of rank 0, or `None` if it has gone. A launcher adds lines of its own.
fn answer(socket: &mut BufReader<UnixStream>) -> Option<Vec<Return>> {
    let mut lines = socket.split(b'\n').map_while(Result::ok);
    lines.find_map(|line| serde_json::from_slice(&line).ok())
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.hang_up();
        let deadline = Instant::now() + EXIT_PATIENCE;
        while matches!(self.launcher.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                kill_descendants(self.launcher.id());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

pub fn call(worker: &WorkerContext, crews: &Crews, task: &Assignment) -> Result<TaskResult> {
    let (outdir, watch) = (&worker.setup.outdir, &worker.watch);
    let launch = || {
        crews.dismiss_beyond(crews.most_ranks);
        // Launchers fail now and then, and a failure here costs the farm this node.
        Crew::launch(worker, task).or_else(|_| Crew::launch(worker, task))
    };
    let crew = crews.take(&task.hosts).map_or_else(launch, |crew| Ok(Some(crew)))?;
    let Some(mut crew) = crew else { return Ok(End::Stopped.into()) };

    let call = Call {
        args: task.args.clone(),
        cores: task.cores.clone(),
        logs: outdir.running_logs(&task.id),
        ranks_here: task.cores_here,
        elsewhere: outdir.scratch(task.task),
    };
    let ended_logs = outdir.logs(&task.id);
    if task.attempt > 1 {
        ended_logs.iter().zip(&call.logs).for_each(|(from, to)| _ = fs::rename(from, to));
    } else {
        outdir.set_logs_aside(&task.id)?;
    }
    let mut logs = [open_log(&call.logs[0], task.attempt)?, open_log(&call.logs[1], task.attempt)?];
    let heading = format!("{}\n", call.argv().join(" "));
    logs[0].write_all(heading.as_bytes()).with_context(|| cannot_write(&call.logs[0]))?;

    let began = Instant::now();
    watch.attach(task.task, crew.launcher.id());
    watch.start_clock(task.task);
    let returns = crew.call(&call);
    let seconds = began.elapsed().as_secs_f64();
    let (end, efficiency) = match returns {
        Some(ranks) if watch.detach(task.task) => {
            crews.idle().push(crew);
            let failure = ranks.iter().map(|rank| rank.result).find(|&result| result != 0);
            (End::Exited(failure.unwrap_or(0)), efficiency(ranks.iter().map(|rank| rank.times)))
        }
        _ => {
            let status = wait_for_end(worker, task, &mut crew.launcher)?;
            crew.output.rewind()?;
            io::copy(&mut crew.output, &mut logs[1])?;
            (End::Crashed(status.code().unwrap_or(128 + status.signal().unwrap_or(0))), None)
        }
    };

    for rank in call.ranks_here..call.cores.len() {
        for (part, log) in call.logs_of(rank).iter().zip(&mut logs) {
            match File::open(part) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => io::copy(&mut file?, log).and_then(|_| fs::remove_file(part))?,
            }
        }
    }
    for (from, to) in call.logs.iter().zip(&ended_logs) {
        fs::rename(from, to).with_context(|| cannot_write(to))?;
    }
    Ok(TaskResult { end, seconds, efficiency })
}

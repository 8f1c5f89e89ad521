//! Split mode. A *persistent world* is an MPI world that stays up and runs one task after another.
//!
//! Each running task has a world to itself, so a crash or a timeout affects no other task. An idle
//! world holds no cores: its ranks move to the cores of the next task with the same hosts and size.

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

use super::context::{WorkerContext, scratch_directory};
use super::variables;
use crate::output::directory::{cannot_write, open_log};
use crate::process::cpus::bind_thread;
use crate::process::helper::HELPER_ARGUMENT;
use crate::protocol::{TaskAssignment, TaskEnd, TaskResult, send};
use crate::rank::{CallResult, TaskCall, WorldSetup, efficiency};

/// How long `mpirun` has to exit once its ranks have.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a world may take to start.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// Idle ranks cost memory, so a node keeps only this many for each of its cores.
const MAX_IDLE_RANKS_PER_CORE: usize = 4;

struct PersistentWorld {
    hosts: Vec<(String, u32)>,
    ranks_here: usize,
    /// The [reaper](crate::process::reaper) above `mpirun`. It exits when `mpirun` does.
    launcher: Child,
    /// The connection to rank 0. All ranks exit when it closes.
    socket: BufReader<UnixStream>,
    /// The output of `mpirun`, and of the ranks between tasks.
    output: File,
    _scratch: TempDir,
}

/// The worlds that wait for a task, the most recently used last.
pub struct IdleWorlds {
    idle: Mutex<Vec<PersistentWorld>>,
    max_ranks: usize,
}

impl IdleWorlds {
    pub fn new(cores: usize) -> Self {
        Self { idle: Mutex::default(), max_ranks: cores * MAX_IDLE_RANKS_PER_CORE }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<PersistentWorld>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, hosts: &[(String, u32)]) -> Option<PersistentWorld> {
        let mut idle = self.idle();
        idle.retain_mut(|world| {
            world.hosts != hosts || matches!(world.launcher.try_wait(), Ok(None))
        });
        let latest = idle.iter().rposition(|world| world.hosts == hosts)?;
        Some(idle.remove(latest))
    }

    /// Shuts down the least recently used worlds, until at most `max_ranks` idle ranks are left.
    fn trim_to(&self, max_ranks: usize) {
        let mut idle = self.idle();
        let mut ranks = 0;
        let kept = idle.iter().rev().take_while(|world| {
            ranks += world.ranks_here.max(1);
            ranks <= max_ranks
        });
        let surplus = idle.len() - kept.count();
        let surplus: Vec<PersistentWorld> = idle.drain(..surplus).collect();
        drop(idle);
        // Hang up on all before `drop` waits for each, so that they run `MPI_Finalize` in parallel.
        for world in &surplus {
            world.hang_up();
        }
    }

    pub fn shut_down_all(&self) {
        self.trim_to(0);
    }
}

impl PersistentWorld {
    /// Starts a world on a task's cores. `None` if the task was stopped meanwhile.
    fn launch(worker: &WorkerContext, task: &TaskAssignment) -> Result<Option<Self>> {
        let (setup, scratch) = (&worker.setup, scratch_directory()?);
        let world_setup = WorldSetup {
            socket: (task.cores_here > 0).then(|| scratch.path().join("world")),
            library: setup.program.clone().into(),
            mpi: setup.mpi_libraries.clone(),
            is_measured: setup.is_measured,
        };
        let listener = world_setup.socket.as_ref().map(UnixListener::bind).transpose()?;
        let role = ["world", &serde_json::to_string(&world_setup)?];
        let words = worker.launch(task, scratch.path(), role)?;
        let mut output = tempfile::tempfile_in(&scratch)?;
        // `mpirun` inherits this thread's CPU affinity.
        bind_thread(&task.cpus_here())?;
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
        worker.watchdog.attach(task.task, launcher.id());
        worker.watchdog.kill_within(task.task, START_TIMEOUT);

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
        if worker.watchdog.is_stopped(task.task) {
            return Ok(None);
        }
        output.rewind()?;
        let printed = io::read_to_string(output).unwrap_or_default();
        let cause = match printed.lines().find_map(|line| line.strip_prefix("lockstep: ")) {
            Some(ours) => ours.into(),
            None => printed.split_whitespace().take(100).collect::<Vec<_>>().join(" "),
        };
        Err(anyhow!("the ranks did not start ({status}): {cause}"))
    }

    fn call(&mut self, call: &TaskCall) -> Option<Vec<CallResult>> {
        send(self.socket.get_ref(), call).ok()?;
        answer(&mut self.socket)
    }

    fn hang_up(&self) {
        // This fails only if the ranks have exited already.
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
    }
}

/// Whether a child has exited. It is not reaped, since the watchdog may still use its pid.
fn has_ended(child: &Child) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
    waitid(Id::Pid(Pid::from_raw(child.id().cast_signed())), flags) != Ok(WaitStatus::StillAlive)
}

/// Waits for a launcher that should be exiting. The watchdog kills it if it takes too long.
fn wait_for_end(
    worker: &WorkerContext,
    task: &TaskAssignment,
    launcher: &mut Child,
) -> io::Result<ExitStatus> {
    worker.watchdog.attach(task.task, launcher.id());
    worker.watchdog.kill_within(task.task, EXIT_TIMEOUT);
    while !has_ended(launcher) {
        std::thread::sleep(Duration::from_millis(2));
    }
    worker.watchdog.detach(task.task);
    launcher.wait()
}

/// Accepts rank 0's connection. `None` if the launcher exits first.
fn accept(listener: &UnixListener, launcher: &Child) -> io::Result<Option<UnixStream>> {
    while !has_ended(launcher) {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 50_u8) == Ok(1) {
            return listener.accept().map(|(socket, _)| Some(socket));
        }
    }
    Ok(None)
}

/// Reads rank 0's next results, skipping any lines that the launcher prints. `None` if rank 0 has
/// gone.
fn answer(socket: &mut BufReader<UnixStream>) -> Option<Vec<CallResult>> {
    let mut lines = socket.split(b'\n').map_while(Result::ok);
    lines.find_map(|line| serde_json::from_slice(&line).ok())
}

impl Drop for PersistentWorld {
    fn drop(&mut self) {
        self.hang_up();
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while matches!(self.launcher.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                kill_descendants(self.launcher.id());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Runs a task in an idle world of the right size, or else in a new one, and collects its logs.
pub fn call(
    worker: &WorkerContext,
    idle_worlds: &IdleWorlds,
    task: &TaskAssignment,
) -> Result<TaskResult> {
    let (outdir, watchdog) = (&worker.setup.outdir, &worker.watchdog);
    let launch = || {
        idle_worlds.trim_to(idle_worlds.max_ranks);
        // Try twice: launchers fail now and then, and a failure here takes this node out of the
        // farm.
        PersistentWorld::launch(worker, task).or_else(|_| PersistentWorld::launch(worker, task))
    };
    let world = idle_worlds.take(&task.hosts).map_or_else(launch, |world| Ok(Some(world)))?;
    let Some(mut world) = world else { return Ok(TaskEnd::Stopped.into()) };

    let call = TaskCall {
        args: task.args.clone(),
        cores: task.cores.clone(),
        logs: outdir.running_logs(&task.id),
        ranks_here: task.cores_here,
        elsewhere: outdir.scratch(task.task),
    };
    let ended_logs = outdir.logs(&task.id);
    if task.attempt > 1 {
        for (from, to) in ended_logs.iter().zip(&call.logs) {
            // A retry continues the logs of the earlier attempt, if they are still there.
            let _ = fs::rename(from, to);
        }
    } else {
        outdir.set_logs_aside(&task.id)?;
    }
    let mut logs = [open_log(&call.logs[0], task.attempt)?, open_log(&call.logs[1], task.attempt)?];
    let heading = format!("{}\n", call.argv().join(" "));
    logs[0].write_all(heading.as_bytes()).with_context(|| cannot_write(&call.logs[0]))?;

    let began = Instant::now();
    watchdog.attach(task.task, world.launcher.id());
    watchdog.start_clock(task.task);
    let returns = world.call(&call);
    let seconds = began.elapsed().as_secs_f64();
    let (end, efficiency) = match returns {
        Some(ranks) if watchdog.detach(task.task) => {
            idle_worlds.idle().push(world);
            let failure = ranks.iter().map(|rank| rank.result).find(|&result| result != 0);
            (TaskEnd::Exited(failure.unwrap_or(0)), efficiency(ranks.iter().map(|rank| rank.times)))
        }
        _ => {
            let status = wait_for_end(worker, task, &mut world.launcher)?;
            world.output.rewind()?;
            io::copy(&mut world.output, &mut logs[1])?;
            (TaskEnd::Crashed(status.code().unwrap_or(128 + status.signal().unwrap_or(0))), None)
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

//! Split mode: a rank of a persistent world. Rank 0 reads each task from the worker and broadcasts
//! it. All ranks then call the library's entry point, and rank 0 returns their results.

use std::ffi::{CString, OsString, c_int};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_observe::shim::{ShimCounters, ShimListener};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};

use super::library::SharedLibrary;
use super::measure::{RankTimes, find_shim, preload};
use super::mpi::{CommWorld, LoadedMpi};
use super::startup::{bind_rank, end_with_launcher, parse_setup};
use crate::input::arguments;
use crate::output::directory::cannot_write;
use crate::process::cpus::CpuIds;
use crate::process::helper::log_error;
use crate::process::reaper;
use crate::protocol::send;

/// The settings of a persistent world, passed to each rank as a JSON argument.
#[derive(Serialize, Deserialize)]
pub struct WorldSetup {
    /// The Unix socket on which the worker listens. `None` if rank 0 is on another node, in which
    /// case it uses its standard input and output, which `mpirun` forwards.
    pub socket: Option<PathBuf>,
    pub library: PathBuf,
    /// The MPI libraries to try.
    pub mpi: Vec<PathBuf>,
    /// Whether ranks preload the PMPI library.
    pub is_measured: bool,
}

/// One task for a persistent world.
#[derive(Serialize, Deserialize)]
pub struct TaskCall {
    pub args: String,
    /// The CPUs of each rank.
    pub cores: Vec<CpuIds>,
    /// The task's logs: standard output and standard error.
    pub logs: [PathBuf; 2],
    /// How many ranks are on the worker's node.
    pub ranks_here: usize,
    /// The path prefix of the logs of ranks on other nodes. Each has its own files, because nodes
    /// cannot safely append to one file over NFS.
    pub elsewhere: PathBuf,
}

impl TaskCall {
    pub fn argv(&self) -> Vec<String> {
        [vec!["mpi-scheduler".into()], arguments::words(&self.args)].concat()
    }

    pub fn logs_of(&self, rank: usize) -> [PathBuf; 2] {
        let own = |stream| self.elsewhere.with_added_extension(format!("{rank}.{stream}"));
        if rank < self.ranks_here { self.logs.clone() } else { ["out", "err"].map(own) }
    }
}

/// One rank's result of a task. It is gathered over MPI as raw bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CallResult {
    pub result: i32,
    pub times: Option<RankTimes>,
}

/// The `main` of a rank: runs tasks until the worker closes the connection.
pub fn serve_calls(mut words: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let world_setup: WorldSetup = parse_setup(&mut words)?;
    let shim = find_shim(world_setup.is_measured);
    if let Some(shim) = &shim {
        restart_with(shim)?;
    }
    let listener = shim.and_then(|_| ShimListener::private().ok());
    if let Some(listener) = &listener {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var(SOCKET_VARIABLE, listener.address()) };
    }
    reaper::adopt_orphans()?;
    end_with_launcher();
    restore_signals()?;
    buffer_stdout_by_line();
    let mpi = LoadedMpi::load(&world_setup.mpi)?;
    SharedLibrary::open(&world_setup.library, libc::RTLD_LOCAL)?.entry_point()?;

    let world = mpi.initialize();
    let worker =
        (world.rank == 0).then(|| connect_to_worker(world_setup.socket.as_deref())).transpose();
    let mut worker = worker.context("rank 0 cannot reach its worker")?;
    dup2_stdin(File::open("/dev/null")?)?;
    let mut rank = SplitRank {
        library: world_setup.library,
        counters: listener.and_then(|listener| listener.take_own_rank()),
        directory: File::open(".")?,
        own_output: io::stderr().as_fd().try_clone_to_owned()?,
        cpus: Vec::new(),
    };
    loop {
        let mut message = Vec::new();
        if worker.as_mut().is_some_and(|(calls, _)| calls.read_until(b'\n', &mut message).is_err())
        {
            message.clear();
        }
        world.broadcast(&mut message);
        let Ok(call) = serde_json::from_slice::<TaskCall>(&message) else { break };
        let returns = world.gather(rank.run_task(&call, &world)?, call.cores.len());
        if let Some((_, answers)) = &worker {
            // If the worker has gone, the next read finds the end of the stream.
            let _ = send(answers, &returns);
        }
    }
    world.finalize();
    Ok(ExitCode::SUCCESS)
}

/// Opens rank 0's streams for calls and for results, and sends an empty result to say that the
/// world is ready.
fn connect_to_worker(socket: Option<&Path>) -> io::Result<(BufReader<File>, File)> {
    let socket = socket.map(UnixStream::connect).transpose()?;
    let (stdin, stdout) = (io::stdin(), io::stdout());
    let ends = socket.as_ref().map_or([stdin.as_fd(), stdout.as_fd()], |it| [it.as_fd(); 2]);
    let [calls, answers] = ends.map(|end| end.try_clone_to_owned().map(File::from));
    let (calls, answers) = (calls?, answers?);
    send(&answers, &Vec::<CallResult>::new())?;
    Ok((BufReader::new(calls), answers))
}

/// Re-executes this process with the PMPI library in `LD_PRELOAD`. Returns only if the library is
/// preloaded already, or on failure.
fn restart_with(shim: &Path) -> io::Result<()> {
    let loaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if loaded.as_encoded_bytes().starts_with(shim.as_os_str().as_encoded_bytes()) {
        return Ok(());
    }
    let mut again = Command::new(std::env::current_exe()?);
    Err(again.args(std::env::args_os().skip(1)).env("LD_PRELOAD", preload(shim)).exec())
}

/// Restores the default actions of the signals that Rust's runtime handles or ignores. Its handler
/// would swallow a task's `raise(SIGSEGV)`.
fn restore_signals() -> nix::Result<()> {
    for which in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGPIPE] {
        // SAFETY: `SIG_DFL` installs no handler.
        unsafe { signal(which, SigHandler::SigDfl) }?;
    }
    Ok(())
}

/// Makes C's `stdout` line-buffered, so that a crash loses no output and the lines of different
/// ranks do not interleave.
fn buffer_stdout_by_line() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the C library has set up the stream, and nothing has been written to it.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}

struct SplitRank {
    library: PathBuf,
    counters: Option<ShimCounters>,
    /// The working directory, which is restored after each task.
    directory: File,
    /// The file that gets standard output and standard error between tasks.
    own_output: OwnedFd,
    cpus: CpuIds,
}

impl SplitRank {
    fn run_task(&mut self, call: &TaskCall, world: &CommWorld) -> Result<CallResult> {
        let open = |path: PathBuf| {
            let file = File::options().append(true).create(true).open(&path);
            file.with_context(|| cannot_write(&path))
        };
        let [out, err] = call.logs_of(world.rank).map(open);
        dup2_stdout(out?)?;
        dup2_stderr(err?)?;
        if let Some(cpus) = call.cores.get(world.rank).filter(|cpus| **cpus != self.cpus) {
            bind_rank(world.rank, &call.cores);
            self.cpus.clone_from(cpus);
        }
        let args =
            call.argv().into_iter().map(|word| Ok(CString::new(word)?.into_bytes_with_nul()));
        let mut args: Vec<Vec<u8>> = args.collect::<Result<_>>()?;
        let pointers = args.iter_mut().map(|word| word.as_mut_ptr().cast());
        let mut argv: Vec<_> = pointers.chain([std::ptr::null_mut()]).collect();

        // Reloading the library resets its static variables for each task.
        let library = SharedLibrary::open(&self.library, libc::RTLD_LOCAL)?;
        let entry_point = library.entry_point()?;
        let outcome = world.with_duplicate(|mut communicator| {
            reset_getopt();
            let before = self.counters.as_ref().map(|counters| (counters, counters.read()));
            let (argc, communicator) = (args.len() as c_int, (&raw mut communicator).cast());
            // SAFETY: these are the arguments that an entry point expects, and they outlive it.
            let result = unsafe { entry_point(argc, argv.as_mut_ptr(), communicator) };
            let times =
                before.and_then(|(counters, before)| counters.between(before, counters.read()));
            CallResult { result, times: times.map(RankTimes::from) }
        });
        library.flush_output();
        drop(library);
        reaper::wait_for_rest(|note| log_error(note));
        dup2_stdout(&self.own_output)?;
        dup2_stderr(&self.own_output)?;
        nix::unistd::fchdir(&self.directory)?;
        Ok(outcome)
    }
}

/// Resets `getopt`. An entry point is usually a program's former `main`, and expects to parse its
/// arguments from the start.
fn reset_getopt() {
    unsafe extern "C" {
        static mut optind: c_int;
    }
    // SAFETY: only the task uses `getopt`, and it is not running.
    unsafe { optind = 0 };
}

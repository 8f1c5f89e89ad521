//! What a launcher starts on each core of a task: in mpi mode the parent of the program's rank,
//! and in split mode the rank itself.

mod library;
mod meter;
mod mpi;
mod split;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_model::Exit;
use lockstep_sys::process::{kill_descendants, reap};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::meter::Listener;
pub use self::meter::{Times, locate_shim};
pub use self::split::{Call, Enlistment, Return, serve_calls};
use crate::protocol::Cpus;
use crate::worker::{affinity, pin};
use crate::{reaper, signals};

/// What the ranks of a task in mpi mode are told.
#[derive(Serialize, Deserialize)]
pub struct Placement {
    pub id: String,
    /// By rank.
    pub cores: Vec<Cpus>,
    pub shim: Option<PathBuf>,
    /// The start of the names of the files in which ranks leave their times.
    pub times: PathBuf,
}

impl Placement {
    pub fn times_of(&self, rank: usize) -> PathBuf {
        self.times.with_added_extension(rank.to_string())
    }
}

/// The variables that tell a task about itself.
pub fn task_variables(id: &str, cores: usize) -> [(&'static str, String); 2] {
    [("LOCKSTEP_TASK_ID", id.into()), ("LOCKSTEP_TASK_CORES", cores.to_string())]
}

/// Runs one rank of a program on its core, and ends as it does.
pub fn run_program(mut words: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let placement: Placement = instructions(&mut words)?;
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"].into_iter().find_map(number);
    let rank = rank.context("the launcher did not say which rank this is")?;
    settle(rank, &placement.cores);

    let program = words.next().context("there is no program")?;
    let mut command = Command::new(&program);
    command.args(words).envs(task_variables(&placement.id, placement.cores.len()));
    let listener = placement.shim.as_ref().and_then(|shim| {
        let listener = Listener::open().ok()?;
        command.env("LD_PRELOAD", preload(shim)).env(SOCKET_VARIABLE, listener.address());
        Some(listener)
    });
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    // Launchers signal a rank's whole group, so the program hears for itself.
    signals::catch()?;
    end_with_launcher();
    reaper::adopt_orphans()?;
    let child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
    let exit = reaper::wait_for(child.id())?;
    // Its peers may be waiting for a rank that failed, until the launcher hears of it.
    while exit == Exit::Code(0) && signals::heard().is_none() && !reap(|_, _| {}) {
        std::thread::sleep(Duration::from_millis(10));
    }
    reaper::kill_rest();

    if let Some(times) = listener.and_then(|listener| listener.meter()?.whole_life()) {
        // Without this file the task has no efficiency, which is no reason to fail it.
        let _ = std::fs::write(placement.times_of(rank), serde_json::to_vec(&times)?);
    }
    if let Exit::Signal(signal) = exit {
        complain(format_args!("rank {rank} was ended by {}", signal_name(signal.into())));
    }
    Ok(exit.code().into())
}

pub fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

/// Writes a line to standard error, which is a task's log.
pub fn complain(message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = std::io::stderr().write_all(format!("lockstep: {message}\n").as_bytes());
}

fn instructions<T: DeserializeOwned>(words: &mut impl Iterator<Item = OsString>) -> Result<T> {
    let word = words.next().unwrap_or_default();
    serde_json::from_slice(word.as_encoded_bytes()).context("cannot read a rank's instructions")
}

/// Moves every thread to the rank's core, and says so if the kernel had other ideas.
fn settle(rank: usize, cores: &[Cpus]) {
    let Some(cpus) = cores.get(rank).filter(|cpus| !cpus.is_empty()) else { return };
    let threads = procfs::process::Process::myself().and_then(|process| process.tasks());
    for thread in threads.into_iter().flatten().flatten() {
        let _ = pin(Pid::from_raw(thread.tid), cpus);
    }
    let got = affinity(Pid::this()).unwrap_or_default();
    if got != *cpus {
        complain(format_args!("rank {rank} should run on CPUs {cpus:?}, and has {got:?}"));
    }
}

/// The value of `LD_PRELOAD` with the PMPI library first, since it passes calls on.
fn preload(shim: &Path) -> OsString {
    let mut value = OsString::from(shim);
    value.extend(std::env::var_os("LD_PRELOAD").into_iter().flat_map(|rest| [":".into(), rest]));
    value
}

/// A launcher that is killed leaves its ranks spinning. The kernel's own signal for a parent's
/// death will not do: it follows the thread that forked, and launchers fork from several.
fn end_with_launcher() {
    let launcher = parent_id();
    std::thread::spawn(move || {
        while parent_id() == launcher {
            std::thread::sleep(Duration::from_millis(250));
        }
        kill_descendants(std::process::id());
        let _ = nix::sys::signal::raise(Signal::SIGKILL);
    });
}

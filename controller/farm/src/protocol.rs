//! The messages between the coordinator and its workers: one JSON value per line.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::Duration;

use lockstep_launcher::Mpirun;
use lockstep_model::Efficiency;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::options::FarmMode;
use crate::output::directory::Outdir;
use crate::process::cpus::CpuIds;

/// The protocol version. Both ends must be the same build, as they are when the nodes share one
/// executable.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/4");

/// The first message to a worker: the settings that hold for the whole farm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub version: String,
    pub mode: FarmMode,
    /// The program as shell text, or in split mode the library's path.
    pub program: String,
    pub launcher: Option<Mpirun>,
    /// The MPI libraries that a rank in split mode tries to load, if its library links to none.
    pub mpi_libraries: Vec<PathBuf>,
    pub rsh: String,
    /// Whether ranks preload the PMPI library.
    pub is_measured: bool,
    pub outdir: Outdir,
    pub directory: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    pub pins: bool,
    /// How many cores the worker offers. `None` offers all.
    pub slots: Option<u32>,
    /// The CPUs to take the cores from. `None` means the worker's own affinity mask.
    pub cpus: Option<CpuIds>,
}

/// A message from the coordinator to a worker, after the setup.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerRequest {
    Start(TaskAssignment),
    Stop { task: u32 },
    StopAll { at_once: bool },
}

/// A task for a worker to run. A task on one node goes to that node's worker. A task that spans
/// nodes goes to the farm's first worker, because in a Lockstep cluster job only the first node may
/// start processes on other nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskAssignment {
    pub task: u32,
    pub id: String,
    pub args: String,
    /// The number of this attempt, from 1. Later attempts append to the logs of the first.
    pub attempt: u32,
    /// The node and index of the task's first core. No two running tasks have the same slot.
    pub slot: (usize, usize),
    /// How many of the task's cores are on the worker's node. They come first in `cores`.
    pub cores_here: usize,
    /// The task's nodes, each with its number of cores.
    pub hosts: Vec<(String, u32)>,
    /// The CPUs of each of the task's cores, in the order of `hosts`.
    pub cores: Vec<CpuIds>,
}

impl TaskAssignment {
    /// The CPUs of the task's cores on the worker's node.
    pub fn cpus_here(&self) -> CpuIds {
        self.cores[..self.cores_here].concat()
    }
}

/// A core that a worker offers for tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferedCore {
    pub socket: u32,
    pub cpus: CpuIds,
}

/// A message from a worker to the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerEvent {
    Ready {
        cores: Vec<OfferedCore>,
        cpus: usize,
    },
    /// Sent every few seconds, because the connection to a node that dies may stay open.
    Heartbeat,
    /// The worker cannot run tasks, or has received a signal to end.
    Leaving {
        reason: String,
    },
    Ended {
        task: u32,
        result: TaskResult,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskResult {
    pub end: TaskEnd,
    pub seconds: f64,
    pub efficiency: Option<Efficiency>,
}

impl From<TaskEnd> for TaskResult {
    fn from(end: TaskEnd) -> Self {
        Self { end, seconds: 0.0, efficiency: None }
    }
}

/// How an attempt at a task ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskEnd {
    /// The task exited with this code, or in split mode returned it.
    Exited(i32),
    Signalled(i32),
    /// In split mode, a rank died or exited during the call. Holds the launcher's exit code.
    Crashed(i32),
    TimedOut,
    /// The worker stopped the task. Its exit status then says nothing about its work.
    Stopped,
    /// A fault that would fail every task on the node, such as a full disk.
    Broken(String),
}

/// Writes a message and its newline in a single write, so that messages do not interleave.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)?;
    to.flush()
}

/// Reads the next message. `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    from.read_until(b'\n', &mut line)?;
    Ok(line.ends_with(b"\n").then(|| serde_json::from_slice(&line)).transpose()?)
}

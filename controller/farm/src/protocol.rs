//! What the coordinator and a worker say to each other: JSON, a message a line.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::Duration;

use lockstep_model::Efficiency;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::launcher::Launcher;
use crate::options::FarmMode;
use crate::output::directory::Outdir;
use crate::process::host::CpuList;

/// Both ends must be the same build, as they are when nodes share the program's file.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/3");

/// What a worker hears first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub version: String,
    pub mode: FarmMode,
    /// Shell text, or in split mode the library's path.
    pub program: String,
    pub launcher: Option<Launcher>,
    pub rsh: String,
    /// The PMPI library, if tasks are measured.
    pub shim: Option<PathBuf>,
    pub outdir: Outdir,
    pub directory: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    pub pins: bool,
    /// How many cores to offer. `None` is all.
    pub slots: Option<u32>,
    /// The CPUs to take them from, if not those that the worker may run on.
    pub cpus: Option<CpuList>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerRequest {
    Start(TaskAssignment),
    Stop { task: u32 },
    StopAll { at_once: bool },
}

/// A task, for the worker on its node. If it has several, the farm's first worker launches it: in a
/// cluster's job, no other node may start processes elsewhere.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskAssignment {
    pub task: u32,
    pub id: String,
    pub args: String,
    /// Later attempts add to the logs of the first.
    pub attempt: u32,
    /// The node and index of its first core, which no other running task has.
    pub slot: (usize, usize),
    /// How many of its cores are on the worker's node. They come first.
    pub cores_here: usize,
    /// Its nodes, each with the number of its cores.
    pub hosts: Vec<(String, u32)>,
    /// Its cores, in the same order.
    pub cores: Vec<CpuList>,
}

impl TaskAssignment {
    /// Those of its cores on the worker's node.
    pub fn cpus_here(&self) -> CpuList {
        self.cores[..self.cores_here].concat()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferedCore {
    pub socket: u32,
    pub cpus: CpuList,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerEvent {
    Ready {
        cores: Vec<OfferedCore>,
        cpus: usize,
    },
    /// Sent every few seconds, since a node that dies may close nothing.
    Heartbeat,
    /// It cannot serve, or has been told to end.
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskEnd {
    /// By itself, with this code or result.
    Exited(i32),
    Signalled(i32),
    /// In split mode, a rank died or exited in the call. The code is the launcher's.
    Crashed(i32),
    TimedOut,
    /// We ended it. How it exited then says nothing about its work.
    Stopped,
    /// Something failed that would fail every task on the node, such as a full disk.
    Broken(String),
}

/// Writes a message in one piece.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)?;
    to.flush()
}

/// `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    from.read_until(b'\n', &mut line)?;
    Ok(line.ends_with(b"\n").then(|| serde_json::from_slice(&line)).transpose()?)
}

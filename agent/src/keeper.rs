//! The process that keeps one job on one node, so that the job outlives an agent.
//!
//! ```text
//!  agent ──orders──► keeper ──► enter ──exec──► the job's command, as its user
//!        ◄─status───   ▲  └───► enter ──exec──► a launcher's daemon, for a stand-in on another node
//!        stand-in ─────┘ asks for a ticket to another of the job's keepers
//! ```
//!
//! A keeper is the ancestor of all the job's processes, ends them when the job ends, and holds the
//! exit status until the controller has it on disk. It needs no daemon for any of this.

mod calls;
mod confinement;
mod enter;
mod environment;
mod files;
pub(crate) mod link;
mod service;
mod session;
mod stand_in;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use confinement::Cgroups;
pub use enter::enter;
pub use environment::{ALLOCATION_VARIABLE, LAUNCH_COMMAND, SCRATCH_VARIABLE, STAND_IN_NAME};
use lockstep_model::{Exit, LaunchRequest, OsText, Peer};
use serde::{Deserialize, Serialize};
pub use service::keep;
pub use stand_in::stand_in;

/// A program that starts an agent for a cluster must call [`keep`] when given this argument.
pub const KEEPER_ARGUMENT: &str = "keeper";
/// And [`enter`] when given this one.
pub const ENTER_ARGUMENT: &str = "enter";

/// The keeper's socket, in the job's directory.
const SOCKET: &str = "keeper.sock";

/// All that a keeper is told at its start.
#[derive(Debug, Serialize, Deserialize)]
struct Duty {
    grant: LaunchRequest,
    /// For its socket and the files that describe the job.
    directory: PathBuf,
    /// For the job's own temporary files.
    scratch: PathBuf,
    cgroups: Cgroups,
    shim_socket: OsText,
    /// The PMPI library, if the job must load it to be seen.
    preload: Option<PathBuf>,
    /// The agent's own [device variables](lockstep_launcher::variables::names_devices).
    devices: Vec<(OsText, OsText)>,
}

/// The first message on a later connection.
#[derive(Debug, Serialize, Deserialize)]
enum Call {
    /// From an agent. Orders and statuses follow.
    Attend,
    /// From a stand-in. It is answered by a [`Ticket`], or the reason for none.
    Ticket(String),
}

/// Lets a process of the job start others on one of its nodes.
#[derive(Debug, Serialize, Deserialize)]
struct Ticket {
    address: SocketAddr,
    key: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Begin(Vec<Peer>),
    /// Send the command this signal, and let its processes end by themselves.
    Signal(i32),
    Kill,
    /// Go, once the job has ended.
    Dismiss,
}

/// Sent when an agent connects, and at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    /// Where it listens for the job's stand-ins, once it is ready.
    pub(crate) address: Option<SocketAddr>,
    pub(crate) begun: bool,
    /// Set once no process of the job is left.
    pub(crate) end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) exit: Exit,
    pub(crate) wall: Duration,
    pub(crate) trouble: Option<String>,
}

#[cfg(test)]
mod tests;

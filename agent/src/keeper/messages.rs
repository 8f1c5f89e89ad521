//! How a keeper is started and reached, and the messages on its socket.
//!
//! A keeper outlives an upgrade of its agent, so the JSON of these messages must never change.

use std::net::SocketAddr;
use std::time::Duration;

use lockstep_model::{Exit, Peer};
use serde::{Deserialize, Serialize};

/// A program that starts an agent for a cluster must call [`keep`] when given this argument.
pub const KEEPER_ARGUMENT: &str = "keeper";
/// And [`enter`] when given this one.
pub const ENTER_ARGUMENT: &str = "enter";

/// The keeper's socket, in the job's directory.
pub(super) const SOCKET: &str = "keeper.sock";

/// The first message on a later connection.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum KeeperCall {
    /// From an agent. Orders and statuses follow.
    Attend,
    /// From a stand-in. It is answered by a [`Ticket`], or the reason for none.
    Ticket(String),
}

/// Lets a process of the job start others on one of its nodes.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) address: SocketAddr,
    pub(super) key: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum KeeperOrder {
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
pub(crate) struct KeeperStatus {
    /// Where it listens for the job's stand-ins, once it is ready.
    pub(crate) address: Option<SocketAddr>,
    pub(crate) begun: bool,
    /// Set once no process of the job is left.
    pub(crate) end: Option<KeeperResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeeperResult {
    pub(crate) exit: Exit,
    pub(crate) wall: Duration,
    pub(crate) trouble: Option<String>,
}

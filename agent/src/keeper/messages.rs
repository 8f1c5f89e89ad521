//! How a keeper is started and reached, and the messages on its socket.
//!
//! A keeper outlives an upgrade of its agent, so the JSON of these messages must never change.

use std::net::SocketAddr;
use std::time::Duration;

use lockstep_model::{Exit, Peer};
use serde::{Deserialize, Serialize};

/// A program that starts an agent for a cluster must call [`keep`](super::keep) when given this
/// argument.
pub const KEEPER_ARGUMENT: &str = "keeper";
/// A program that starts an agent for a cluster must call [`enter`](super::enter()) when given this
/// argument.
pub const ENTER_ARGUMENT: &str = "enter";

/// The keeper's socket, in the job's directory.
pub(super) const SOCKET: &str = "keeper.sock";

/// The first message on every connection but the one by which the agent started the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum KeeperCall {
    /// From an agent. Orders and statuses follow.
    Attend,
    /// From an rsh agent that wants to reach this node. The answer is a [`Ticket`] or an error.
    Ticket(String),
}

/// The address and key by which an rsh agent reaches the job's keeper on another node.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) address: SocketAddr,
    pub(super) key: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum KeeperOrder {
    /// Run the job's command. The peers are the job's keepers on all its nodes.
    Begin(Vec<Peer>),
    /// Send the command this signal, and let its processes end by themselves.
    Signal(i32),
    Kill,
    /// Exit once the job has ended: the controller has stored the result.
    Dismiss,
}

/// A keeper's state, sent when an agent connects and at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KeeperStatus {
    /// Where the keeper listens for the job's rsh agents. Set once the job is prepared.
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

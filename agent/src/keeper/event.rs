//! What a keeper's connections and tasks report to its main loop.

use std::ffi::OsString;
use std::io;
use std::process::Child;

use lockstep_model::Exit;
use tokio::sync::oneshot;

use super::messages::{KeeperOrder, Ticket};

pub(super) enum KeeperEvent {
    Order(KeeperOrder),
    /// The `enter` process has executed the job's command, or has failed with this message.
    Entered(String),
    /// The rsh agent with this process id wants to reach the named node.
    Ticket(i32, String, oneshot::Sender<Result<Ticket, String>>),
    /// An rsh agent on another node wants this shell line run here.
    Session(OsString, oneshot::Sender<io::Result<(Child, oneshot::Receiver<Exit>)>>),
}

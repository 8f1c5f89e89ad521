//! What a keeper's connections and tasks report to its main loop.

use std::ffi::OsString;
use std::io;
use std::process::Child;

use lockstep_model::Exit;
use tokio::sync::oneshot;

use super::messages::{KeeperOrder, Ticket};

pub(super) enum KeeperEvent {
    Order(KeeperOrder),
    /// The command has been executed, or this is why not.
    Entered(String),
    /// The process with this id wants to reach that node.
    Ticket(i32, String, oneshot::Sender<Result<Ticket, String>>),
    /// A stand-in wants this shell line run.
    Session(OsString, oneshot::Sender<io::Result<(Child, oneshot::Receiver<Exit>)>>),
}

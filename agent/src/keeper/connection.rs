//! Serves one connection to a keeper's socket: an agent's orders, or an rsh agent's ticket request.

use std::io;

use lockstep_model::JobId;
use lockstep_wire::frames::{self, DAEMON_LIMIT, OPENING_TIMEOUT, Reader};
use nix::unistd::geteuid;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot, watch};

use super::event::KeeperEvent;
use super::messages::{KeeperCall, KeeperStatus, Ticket};

/// The most bytes in a [`KeeperCall`], which holds no more than a node's name.
const MAX_CALL_BYTES: usize = 4096;

/// What a connection needs of its keeper.
pub(super) struct KeeperConnection {
    pub(super) job: JobId,
    /// The job's user.
    pub(super) uid: u32,
    pub(super) events: mpsc::Sender<KeeperEvent>,
    pub(super) status: watch::Receiver<KeeperStatus>,
}

/// The answer to a process that asks for a ticket from outside the job.
pub(super) fn refuse(job: JobId) -> Result<Ticket, String> {
    Err(format!("only processes of job {job} can start others in it"))
}

impl KeeperConnection {
    pub(super) async fn answer(self, stream: UnixStream) -> io::Result<()> {
        let caller = stream.peer_cred()?;
        let (reader, mut writer) = stream.into_split();
        // Refuse other users by uid: their process could exit, and a process of the job reuse its
        // pid before the check. Refusing before the first read also means that they cannot hold
        // our descriptors open.
        if ![0, self.uid].contains(&caller.uid()) {
            return frames::send(&mut writer, &refuse(self.job)).await;
        }
        let mut reader = Reader::new(reader, MAX_CALL_BYTES);
        match reader.within(OPENING_TIMEOUT).await? {
            KeeperCall::Attend if caller.uid() == geteuid().as_raw() => {
                reader.set_limit(DAEMON_LIMIT);
                self.serve_agent(reader, writer).await
            }
            KeeperCall::Attend => Ok(()),
            KeeperCall::Ticket(node) => {
                let (reply, ticket) = oneshot::channel();
                self.tell(KeeperEvent::Ticket(caller.pid().unwrap_or_default(), node, reply))
                    .await?;
                frames::send(&mut writer, &ticket.await.map_err(io::Error::other)?).await
            }
        }
    }

    /// Passes on an agent's orders, and sends it each new status, until it disconnects.
    pub(super) async fn serve_agent(
        mut self,
        mut orders: Reader<OwnedReadHalf>,
        mut agent: OwnedWriteHalf,
    ) -> io::Result<()> {
        self.status.mark_changed();
        loop {
            tokio::select! {
                order = orders.next() => self.tell(KeeperEvent::Order(order?)).await?,
                Ok(()) = self.status.changed() => {
                    let status = self.status.borrow_and_update().clone();
                    frames::send(&mut agent, &status).await?;
                }
            }
        }
    }

    async fn tell(&self, event: KeeperEvent) -> io::Result<()> {
        self.events.send(event).await.map_err(io::Error::other)
    }
}

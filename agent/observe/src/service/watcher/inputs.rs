//! Small tasks that wait on descriptors and tell the watcher.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use lockstep_sys::os;
use lockstep_sys::perf::PerfRing;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::Sender;
use tokio::task::{AbortHandle, spawn_blocking};

use super::{Message, ProcessId};
use crate::discover::mmap_events;
use crate::discover::ownership::Ownership;
use crate::discover::scan::OwnedProcess;
use crate::service::quota::UserQuota;
use crate::service::readable::readable;
use crate::shim::{ShimConnection, ShimListener, map_segment};

/// The most connections that one user has open. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 4096;
/// The most workers that look at the processes behind one user's connections.
const MAX_GREETERS: usize = 4;
/// How long a connection may take to send its segment.
const GREETING_DEADLINE: Duration = Duration::from_secs(2);
/// A rank says that it has started and that it has finished. More is not listened to.
const MAX_CHANGES: usize = 4;

pub(crate) struct Inputs {
    pub probe_events: Option<OwnedFd>,
    pub mappings: Vec<PerfRing>,
    pub listener: ShimListener,
}

impl Inputs {
    pub fn spawn(self, ownership: &Arc<Ownership>, outbox: &Sender<Message>) -> io::Result<()> {
        if let Some(events) = self.probe_events {
            tokio::spawn(forward(readable(events)?, outbox.clone(), |_| {
                Some(Message::ProbeEvents)
            }));
        }
        for ring in self.mappings {
            let events = |ring: &mut PerfRing| {
                Some(mmap_events::drain(ring))
                    .filter(|all| !all.is_empty())
                    .map(Message::MmapEvents)
            };
            tokio::spawn(forward(readable(ring)?, outbox.clone(), events));
        }
        tokio::spawn(accept(readable(self.listener)?, Arc::clone(ownership), outbox.clone()));
        Ok(())
    }
}

async fn forward<T: AsRawFd>(
    mut source: AsyncFd<T>,
    outbox: Sender<Message>,
    read: impl Fn(&mut T) -> Option<Message>,
) {
    while let Ok(mut ready) = source.readable_mut().await {
        ready.clear_ready();
        if let Some(message) = read(ready.get_inner_mut()) {
            drop(outbox.send(message).await);
        }
    }
}

async fn accept(
    listener: AsyncFd<ShimListener>,
    ownership: Arc<Ownership>,
    outbox: Sender<Message>,
) {
    let (connections, greeters) = (UserQuota::new(MAX_CONNECTIONS), UserQuota::new(MAX_GREETERS));
    loop {
        let accepted = listener.async_io(Interest::READABLE, ShimListener::accept).await;
        let Ok(connection) = accepted.and_then(readable) else {
            // Out of descriptors, most likely. Ranks wait in the backlog and lose nothing.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Some(permit) = connections.take(connection.get_ref().uid) else { continue };
        let (ownership, outbox, greeters) =
            (Arc::clone(&ownership), outbox.clone(), greeters.clone());
        tokio::spawn(async move {
            let _held = permit;
            let Some(message) = greet(&connection, ownership, &greeters).await else { return };
            drop(outbox.send(message).await);
            for _ in 0..MAX_CHANGES {
                let Ok(_) = receive(&connection).await else { break };
                drop(outbox.send(Message::Changed(connection.get_ref().pid)).await);
            }
        });
    }
}

async fn receive(connection: &AsyncFd<ShimConnection>) -> io::Result<Option<OwnedFd>> {
    connection.async_io(Interest::READABLE, ShimConnection::receive).await
}

async fn greet(
    connection: &AsyncFd<ShimConnection>,
    ownership: Arc<Ownership>,
    greeters: &UserQuota,
) -> Option<Message> {
    let memory =
        tokio::time::timeout(GREETING_DEADLINE, receive(connection)).await.ok()?.ok()??;
    let (pid, uid) = (connection.get_ref().pid, connection.get_ref().uid);
    let admit = move || {
        // A child can keep the connection until another user's process has the id that made it.
        let owned = OwnedProcess::of(pid, &ownership).filter(|it| it.identity.uid == uid)?;
        Some(Message::Connected(pid, owned, map_segment(memory)))
    };
    spawn_blocking(greeters.admit(uid, admit).await).await.ok()?
}

/// Fails if the process has already gone.
pub(super) fn watch_exit(id: ProcessId, outbox: Sender<Message>) -> io::Result<AbortHandle> {
    let process = readable(os::open_pidfd(id.0)?)?;
    let watch = async move {
        drop(process.readable().await);
        drop(outbox.send(Message::Exited(id)).await);
    };
    Ok(tokio::spawn(watch).abort_handle())
}

//! The tasks that wait on descriptors and turn what they read into messages for the event loop.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use lockstep_sys::process::{Pidfd, stat_of};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::timeout;

use super::message::{LoopMessage, Outbox, ProcessKey};
use super::mmap_input::MmapInput;
use super::quota::UserQuota;
use crate::discover::{MmapRing, OwnedProcess, Ownership};
use crate::shim::{ShimConnection, ShimCounters, ShimListener};

/// How often a process is checked for its exit where there are no pidfds.
const EXIT_POLL: Duration = Duration::from_millis(200);
/// The most connections that one user can have open. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 4096;
/// The most workers that identify the processes behind one user's connections.
const MAX_IDENTIFIERS: usize = 4;
/// How long a new connection may take to send its shared memory.
const SEGMENT_TIMEOUT: Duration = Duration::from_secs(2);
/// A rank sends a message when it starts and when it finishes. A connection is closed after this
/// many, so that it cannot keep the observer busy.
const MAX_STAGE_MESSAGES: usize = 4;

pub(super) struct Inputs {
    /// The ring buffers that the BPF programs write. Empty if eBPF is not in use.
    pub bpf_rings: Vec<OwnedFd>,
    pub mmap_rings: Vec<MmapRing>,
    pub listener: ShimListener,
}

impl Inputs {
    pub fn spawn(self, ownership: &Arc<Ownership>, outbox: &Outbox) -> io::Result<()> {
        for ring in self.bpf_rings {
            tokio::spawn(forward_probe_events(readable(ring)?, outbox.clone()));
        }
        if !self.mmap_rings.is_empty() {
            tokio::spawn(MmapInput::new(self.mmap_rings)?.run(outbox.clone()));
        }
        tokio::spawn(accept(readable(self.listener)?, Arc::clone(ownership), outbox.clone()));
        Ok(())
    }
}

pub(super) fn readable<T: AsFd + AsRawFd + 'static>(source: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: a `'static` value that is `AsFd` owns its descriptor, and none of the types used here
    // ever replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}

async fn forward_probe_events(ring: AsyncFd<OwnedFd>, outbox: Outbox) {
    while let Ok(mut ready) = ring.readable().await {
        ready.clear_ready();
        drop(outbox.send(LoopMessage::ProbeEvents).await);
    }
}

async fn accept(listener: AsyncFd<ShimListener>, ownership: Arc<Ownership>, outbox: Outbox) {
    let connections = UserQuota::new(MAX_CONNECTIONS);
    let identifiers = UserQuota::new(MAX_IDENTIFIERS);
    loop {
        let accepted = listener.async_io(Interest::READABLE, ShimListener::accept).await;
        let Ok(connection) = accepted.and_then(readable) else {
            // Most likely we are out of descriptors. Ranks wait in the backlog and lose nothing.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Some(permit) = connections.take(connection.get_ref().uid) else { continue };
        let (ownership, outbox, identifiers) =
            (Arc::clone(&ownership), outbox.clone(), identifiers.clone());
        tokio::spawn(async move {
            let _held = permit;
            let Some(message) = identify(&connection, ownership, &identifiers).await else {
                return;
            };
            drop(outbox.send(message).await);
            for _ in 0..MAX_STAGE_MESSAGES {
                let Ok(_) = receive(&connection).await else { break };
                drop(outbox.send(LoopMessage::ShimStageChanged(connection.get_ref().pid)).await);
            }
        });
    }
}

async fn receive(connection: &AsyncFd<ShimConnection>) -> io::Result<Option<OwnedFd>> {
    connection.async_io(Interest::READABLE, ShimConnection::receive).await
}

/// Receives a new connection's shared memory, and finds out which process and job it belongs to.
async fn identify(
    connection: &AsyncFd<ShimConnection>,
    ownership: Arc<Ownership>,
    identifiers: &UserQuota,
) -> Option<LoopMessage> {
    let memory = timeout(SEGMENT_TIMEOUT, receive(connection)).await.ok()?.ok()??;
    let ShimConnection { pid, uid, .. } = *connection.get_ref();
    let work = move || {
        // A child can hold the connection open after its parent has exited, and the parent's id can
        // then go to another user's process. Hence the check of the user.
        let process = OwnedProcess::of(pid, &ownership).filter(|it| it.identity.uid == uid)?;
        Some(LoopMessage::ShimConnected(pid, process, ShimCounters::map(memory)))
    };
    spawn_blocking(identifiers.admit(uid, work).await).await.ok()?
}

/// Sends [`LoopMessage::Exited`] when the process exits. Fails if it has already gone.
pub(super) fn watch_exit(key: ProcessKey, outbox: Outbox) -> io::Result<AbortHandle> {
    let started =
        move || stat_of(key.pid.cast_signed()).filter(|it| it.state != 'Z').map(|it| it.starttime);
    let exit = match Pidfd::open(key.pid) {
        Ok(process) => Ok(readable(process)?),
        // Linux has pidfds from 5.3 on.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Err(started().ok_or(error)?),
        Err(error) => return Err(error),
    };
    let watch = async move {
        match exit {
            Ok(process) => drop(process.readable().await),
            Err(at) => {
                while started() == Some(at) {
                    tokio::time::sleep(EXIT_POLL).await;
                }
            }
        }
        drop(outbox.send(LoopMessage::Exited(key)).await);
    };
    Ok(tokio::spawn(watch).abort_handle())
}

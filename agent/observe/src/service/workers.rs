//! Runs blocking work off the event loop, on tokio's pool of blocking threads.
//!
//! The workers inherit the observer's real-time priority, which they need to attach probes before
//! `MPI_Init` returns on a machine whose cores are all busy. But a user's files decide how long some
//! of the work takes, so the time spent on it at that priority is limited.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lockstep_sys::clock::{monotonic_ns, thread_cpu_ns};
use lockstep_sys::priority;
use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use super::message::{LoopMessage, Outbox};
use super::quota::UserQuota;
use crate::probe::ProbeLink;

/// The most workers that read one user's files and memory. On a dead file server each of them can
/// block forever.
const MAX_READERS: usize = 16;
/// How long one piece of a user's work keeps the real-time priority.
pub(super) const MAX_URGENT_TIME: Duration = Duration::from_millis(300);
/// A token bucket limits all such work together: this much time must pass for each nanosecond of it.
const PRICE: u64 = 10;
/// The most time that the bucket can save up, for the start of a large job.
const DEPTH_NS: u64 = 60_000_000_000;

/// The time up to which the bucket's tokens are spent.
static PAID_UNTIL: AtomicU64 = AtomicU64::new(0);

/// What a task needs to get a worker and to report back.
#[derive(Clone)]
pub(super) struct WorkerPool {
    pub readers: UserQuota,
    pub outbox: Outbox,
}

impl WorkerPool {
    pub fn new(outbox: Outbox) -> Self {
        Self { readers: UserQuota::new(MAX_READERS), outbox }
    }

    /// Sends a message to the event loop, unless the loop has stopped.
    pub async fn send(&self, message: LoopMessage) {
        drop(self.outbox.send(message).await);
    }

    /// Runs work that attaches probes, and sends its result.
    pub fn link(&self, work: impl FnOnce() -> LoopMessage + Send + 'static) {
        let outbox = self.outbox.clone();
        spawn_blocking(move || drop(outbox.blocking_send(work())));
    }

    /// Runs work that reads the files or memory of user `uid` [`urgently`], and sends the message
    /// that `report` makes of its result.
    pub fn read<T: Send + 'static>(
        &self,
        uid: u32,
        work: impl FnOnce() -> T + Send + 'static,
        report: impl FnOnce(Result<T, JoinError>) -> Option<LoopMessage> + Send + 'static,
    ) {
        let workers = self.clone();
        tokio::spawn(async move {
            let work = workers.readers.admit(uid, work).await;
            if let Some(message) = report(urgently(work).await) {
                workers.send(message).await;
            }
        });
    }
}

/// Removes probes. Each link gets its own worker, since closing one waits for an RCU grace period.
pub(super) fn close_links(links: Vec<ProbeLink>) {
    for link in links {
        spawn_blocking(move || drop(link));
    }
}

/// Removes probes that nothing hits any more.
pub(super) fn close_idle_links(links: Vec<ProbeLink>) {
    if links.first().is_some_and(ProbeLink::is_classic) {
        spawn_blocking(move || ProbeLink::close_lazily(links));
    } else {
        close_links(links);
    }
}

/// Runs work that has no deadline to meet, at normal priority.
pub(super) async fn at_normal_priority<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    spawn_blocking(move || {
        priority::lower(gettid());
        let result = work();
        priority::raise();
        result
    })
    .await
}

/// Runs work at real-time priority, for at most [`MAX_URGENT_TIME`] and only while the token bucket
/// lasts. After that the work goes on at normal priority, so no user can hog the machine with it.
pub(super) async fn urgently<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let worker: Arc<Mutex<Option<Pid>>> = Arc::default();
    let own = Arc::clone(&worker);
    let mut task = spawn_blocking(move || {
        let (now, used) = (monotonic_ns(), thread_cpu_ns());
        *own.lock() = Some(gettid());
        let is_urgent = PAID_UNTIL.fetch_max(now.saturating_sub(DEPTH_NS), Relaxed) <= now;
        if !is_urgent {
            priority::lower(gettid());
        }
        let result = work();
        *own.lock() = None;
        priority::raise();
        if is_urgent {
            let used = thread_cpu_ns() - used;
            PAID_UNTIL.fetch_add(PRICE * used.min(MAX_URGENT_TIME.as_nanos() as u64), Relaxed);
        }
        result
    });
    loop {
        if let Ok(result) = tokio::time::timeout(MAX_URGENT_TIME, &mut task).await {
            return result;
        }
        // The lock is held while lowering, so that the thread cannot have moved on to other work.
        if let Some(thread) = *worker.lock() {
            priority::lower(thread);
        }
    }
}

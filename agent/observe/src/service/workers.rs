//! Ranks keep every core busy, so a thread that must answer them in time needs a real-time priority.
//!
//! Without the privilege these calls do nothing, and we answer later.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lockstep_sys::clock;
use lockstep_sys::priority::{lower, raise};
use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use tokio::task::{JoinError, spawn_blocking};

/// How long one piece of a user's work keeps the priority.
pub(crate) const LONGEST_URGENCY: Duration = Duration::from_millis(300);
/// All such work together gets it for one part in this many of one core.
const PRICE: u64 = 10;
/// The most time whose share can be saved for the start of a large job.
const DEPTH_NS: u64 = 60_000_000_000;

/// The time up to which that share is used.
static PAID_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Does work that nobody races, on a worker that waits its turn like any other thread.
pub(crate) async fn idly<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    spawn_blocking(move || {
        lower(gettid());
        let result = work();
        raise();
        result
    })
    .await
}

/// Does work whose length a user's files decide, on a worker. It races `MPI_Init`, so it keeps the
/// real-time priority, but only for so long that no user can take the machine with it.
pub(crate) async fn race<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let worker: Arc<Mutex<Option<Pid>>> = Arc::default();
    let own = Arc::clone(&worker);
    let mut task = spawn_blocking(move || {
        let (now, used) = (clock::monotonic_ns(), clock::thread_cpu_ns());
        *own.lock() = Some(gettid());
        let is_urgent = PAID_UNTIL.fetch_max(now.saturating_sub(DEPTH_NS), Relaxed) <= now;
        if !is_urgent {
            lower(gettid());
        }
        let result = work();
        *own.lock() = None;
        raise();
        if is_urgent {
            let used = clock::thread_cpu_ns() - used;
            PAID_UNTIL.fetch_add(PRICE * used.min(LONGEST_URGENCY.as_nanos() as u64), Relaxed);
        }
        result
    });
    loop {
        match tokio::time::timeout(LONGEST_URGENCY, &mut task).await {
            Ok(result) => return result,
            Err(_) => worker.lock().iter().copied().for_each(lower),
        }
    }
}

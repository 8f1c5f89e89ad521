//! Ranks keep every core busy, so a thread that must answer them in time needs a real-time priority.
//!
//! Without the privilege these calls do nothing, and we answer later. [`try_real_time`] says so.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use crate::counters::clock;

/// How long one piece of a user's work keeps the priority.
pub(crate) const LONGEST_URGENCY: Duration = Duration::from_millis(300);
/// All such work together gets it for one part in this many of one core.
const PRICE: u64 = 10;
/// The most time whose share can be saved for the start of a large job.
const DEPTH_NS: u64 = 60_000_000_000;

/// The time up to which that share is used.
static PAID_UNTIL: AtomicU64 = AtomicU64::new(0);

/// A switch of jobs comes before all that the observer does, which has the lowest priority.
const SWITCH_PRIORITY: i32 = 10;

fn set_policy(thread: Pid, policy: i32, sched_priority: i32) -> nix::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: the parameters outlive the call, which changes one thread of ours.
    let status =
        unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &raw const parameters) };
    nix::errno::Errno::result(status).map(drop)
}

/// Whether our threads can have a real-time priority. If not, why, and what to do about it.
pub(crate) fn try_real_time() -> Result<(), (String, &'static str)> {
    let attempt = std::thread::spawn(|| set_policy(gettid(), libc::SCHED_FIFO, 1)).join();
    let Ok(Err(errno)) = attempt else { return Ok(()) };
    const CAP_SYS_NICE: u64 = 1 << 23;
    let status = lockstep_sys::os::status(std::process::id());
    Err(if status.is_some_and(|status| status.capeff & CAP_SYS_NICE != 0) {
        (
            format!(
                "our cpu cgroup has no real-time budget (CONFIG_RT_GROUP_SCHED): {}",
                errno.desc()
            ),
            "Take Delegate=yes, CPUAccounting and CPUQuota off the units beside ours, or with cgroup v1 \
             set cpu.rt_runtime_us down to our cgroup",
        )
    } else {
        ("it needs CAP_SYS_NICE".into(), "Run with sudo, or raise `ulimit -r` to 10")
    })
}

/// Runs the calling thread, and those that it starts, ahead of every ordinary one.
pub(crate) fn raise() {
    let _ = set_policy(gettid(), libc::SCHED_FIFO, 1);
}

fn lower(thread: Pid) {
    let _ = set_policy(thread, libc::SCHED_OTHER, 0);
}

/// Makes the calling thread wake on time, ahead of ranks and, if allowed, of the observer.
pub fn become_punctual() {
    let _ = nix::sys::prctl::set_timerslack(1);
    for priority in [1, SWITCH_PRIORITY] {
        let _ = set_policy(gettid(), libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, priority);
    }
}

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
        let (now, used) = (clock::monotonic(), clock::read(ClockId::CLOCK_THREAD_CPUTIME_ID));
        *own.lock() = Some(gettid());
        let is_urgent = PAID_UNTIL.fetch_max(now.saturating_sub(DEPTH_NS), Relaxed) <= now;
        if !is_urgent {
            lower(gettid());
        }
        let result = work();
        *own.lock() = None;
        raise();
        if is_urgent {
            let used = clock::read(ClockId::CLOCK_THREAD_CPUTIME_ID) - used;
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

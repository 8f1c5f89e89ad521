//! Real-time scheduling. Ranks keep every core busy, so a thread that must react to them in time
//! needs `SCHED_FIFO`.
//!
//! Without the privilege the setters do nothing, and the thread merely reacts later.
//! [`try_real_time`] tells whether that is so.

use nix::errno::Errno;
use nix::unistd::{Pid, gettid};

/// The lowest real-time priority, which is still ahead of every ordinary thread.
const LOWEST: i32 = 1;
/// The time slicer's priority. A switch between jobs must not wait for the observer's work.
const PUNCTUAL: i32 = 10;
const CAP_SYS_NICE: u64 = 1 << 23;

fn set_policy(thread: Pid, policy: i32, sched_priority: i32) -> nix::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: the parameters outlive the call, which only reads them.
    let status =
        unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &raw const parameters) };
    Errno::result(status).map(drop)
}

/// Tries a real-time priority on a new thread. On failure, returns the cause and how to fix it.
pub fn try_real_time() -> Result<(), (String, &'static str)> {
    let attempt = std::thread::spawn(|| set_policy(gettid(), libc::SCHED_FIFO, LOWEST)).join();
    let Ok(Err(errno)) = attempt else { return Ok(()) };
    let status = crate::os::status(std::process::id());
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

/// Gives the calling thread, and the threads that it starts, the lowest real-time priority.
pub fn raise() {
    let _ = set_policy(gettid(), libc::SCHED_FIFO, LOWEST);
}

/// Returns a thread to normal scheduling.
pub fn lower(thread: Pid) {
    let _ = set_policy(thread, libc::SCHED_OTHER, 0);
}

/// Makes the calling thread wake on time: no timer slack, and a priority ahead of ranks and, if
/// `RLIMIT_RTPRIO` allows, ahead of the observer. Children do not inherit the priority.
pub fn become_punctual() {
    let _ = nix::sys::prctl::set_timerslack(1);
    for priority in [LOWEST, PUNCTUAL] {
        let _ = set_policy(gettid(), libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, priority);
    }
}

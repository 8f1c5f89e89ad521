//! The CPUs on which a thread may run. Thread id 0 means the calling thread.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// A thread's CPUs, in ascending order. A process id names the process's main thread.
pub fn get(tid: u32) -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(Pid::from_raw(tid.cast_signed()))?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Binds a thread, and the threads and processes that it starts from now on, to `cpus`.
/// It does not allocate, so a child can call it between `fork` and `exec`.
pub fn set(tid: u32, cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu)?;
    }
    Ok(sched_setaffinity(Pid::from_raw(tid.cast_signed()), &set)?)
}

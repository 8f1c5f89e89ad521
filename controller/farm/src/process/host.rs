//! The host name and CPU affinity.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The operating system's numbers for the hardware threads of a core. Empty if nothing is pinned.
pub type CpuList = Vec<usize>;

pub fn affinity(process: Pid) -> nix::Result<CpuList> {
    let set = sched_getaffinity(process)?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Confines a thread, and what it starts. No CPUs means no change.
pub fn pin(thread: Pid, cpus: &[usize]) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    if cpus.is_empty() { Ok(()) } else { sched_setaffinity(thread, &set) }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or("localhost".into(), |name| name.to_string_lossy().into())
}

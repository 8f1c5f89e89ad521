//! Binds tasks to the CPUs of their cores.

use anyhow::{Context, Result};
use lockstep_sys::affinity;

/// The kernel's numbers of some CPUs (hardware threads). Empty if nothing is to be bound.
pub type CpuIds = Vec<usize>;

/// Binds the calling thread, and all that it starts from now on. Does nothing if `cpus` is empty.
pub fn bind_thread(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    affinity::set(0, cpus).with_context(|| format!("cannot run on CPUs {cpus:?}"))
}

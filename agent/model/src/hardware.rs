//! The cores and memory that a node offers to jobs.

use serde::{Deserialize, Serialize};

/// A node's memory and the cores that may be used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// The machine's memory, in bytes.
    pub memory_bytes: u64,
    /// The usable cores, in logical order.
    pub cores: Vec<Core>,
}

/// One core. All numbers but `cpus` are logical: they count from 0 over the whole machine,
/// unusable cores included, in the order that hwloc and so Open MPI use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Core {
    /// The core's logical number.
    pub index: u32,
    /// The logical number of the core's socket.
    pub socket: u32,
    /// The logical number of the core's NUMA node, counting only NUMA nodes that have cores.
    pub numa: u32,
    /// The kernel's numbers for its usable hardware threads, ascending; never empty.
    pub cpus: Vec<usize>,
}

impl Hardware {
    /// The kernel's numbers for all usable hardware threads, ascending.
    pub fn cpus(&self) -> Vec<usize> {
        let mut cpus: Vec<_> = self.cores.iter().flat_map(|core| &core.cpus).copied().collect();
        cpus.sort_unstable();
        cpus
    }

    /// The number of sockets with a usable core.
    pub fn sockets(&self) -> usize {
        self.cores.chunk_by(|a, b| a.socket == b.socket).count()
    }

    /// The number of NUMA nodes with a usable core.
    pub fn numa_nodes(&self) -> usize {
        self.cores.chunk_by(|a, b| a.numa == b.numa).count()
    }

    /// Keeps only the hardware threads in `cpus`. Cores keep their logical numbers.
    pub fn restricted_to(mut self, cpus: &[usize]) -> Self {
        self.cores.retain_mut(|core| {
            core.cpus.retain(|cpu| cpus.contains(cpu));
            !core.cpus.is_empty()
        });
        self
    }
}

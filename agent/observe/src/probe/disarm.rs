//! Takes breakpoints out of one process at once, for classic uprobes.
//!
//! The kernel removes those one at a time, each in tens of milliseconds, which is too slow for a
//! hot loop or a debugger. So the original instruction is written back first, as a debugger would
//! do it. When the kernel later finds no breakpoint there, it leaves the page alone.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::binary::mapping::Mapping;

const BREAKPOINT: &[u8] =
    if cfg!(target_arch = "aarch64") { &[0xa0, 0, 0x20, 0xd4] } else { &[0xcc] };

/// The MPI library's code in one process.
pub(super) struct ProbedCode {
    /// `/proc/PID/mem`. It stays tied to the address space, whatever becomes of the process's id.
    memory: File,
    mapping: Mapping,
}

impl ProbedCode {
    pub fn open(pid: u32, mapping: Mapping) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        Ok(Self { memory, mapping })
    }

    /// Restores the instruction at this offset of the library's `file`, if it has a breakpoint.
    pub fn disarm(&self, file: &File, offset: u64) -> io::Result<()> {
        let Mapping { addresses, offset: first, .. } = &self.mapping;
        let address = addresses.start.wrapping_add(offset.wrapping_sub(*first));
        let (mut present, mut original) = ([0; BREAKPOINT.len()], [0; BREAKPOINT.len()]);
        if !addresses.contains(&address) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        file.read_exact_at(&mut original, offset)?;
        self.memory.read_exact_at(&mut present, address)?;
        if present == BREAKPOINT { self.memory.write_all_at(&original, address) } else { Ok(()) }
    }
}

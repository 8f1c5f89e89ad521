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

/// How much code is compared with the file before a byte of it is changed.
const BLOCK_BYTES: usize = 256;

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
        if !addresses.contains(&address) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // The library may have been unloaded, so the code around the probe must still be its own.
        let within = (address % BLOCK_BYTES as u64) as usize;
        let (mut present, mut original) = ([0; BLOCK_BYTES], [0; BLOCK_BYTES]);
        file.read_exact_at(&mut original, offset - within as u64)?;
        self.memory.read_exact_at(&mut present, address - within as u64)?;
        let mut pairs = present.chunks(BREAKPOINT.len()).zip(original.chunks(BREAKPOINT.len()));
        if !pairs.all(|(present, original)| present == original || present == BREAKPOINT) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let instruction = within..within + BREAKPOINT.len();
        if present[instruction.clone()] == original[instruction.clone()] {
            return Ok(());
        }
        self.memory.write_all_at(&original[instruction], address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_breakpoint_is_taken_out_only_of_the_librarys_own_code() {
        let [file, memory] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        file.write_all_at(&[7; 4096], 0).unwrap();
        let mapping = Mapping { addresses: 0..4096, ..Mapping::whole(&file).unwrap() };
        let code = ProbedCode { memory, mapping };
        let disarmed = |around: u8| {
            code.memory.write_all_at(&[around; 4096], 0).unwrap();
            code.memory.write_all_at(BREAKPOINT, 300).unwrap();
            let (result, mut byte) = (code.disarm(&file, 300), [0]);
            code.memory.read_exact_at(&mut byte, 300).unwrap();
            (result.is_ok(), byte[0])
        };
        assert_eq!([disarmed(7), disarmed(9)], [(true, 7), (false, BREAKPOINT[0])]);
    }
}

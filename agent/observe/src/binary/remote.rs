//! Reads another process while it runs. Each call can block, as on a page that is not in memory.

use std::fs;
use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The part of a saved return address that is the address. arm64 can put a signature in the rest.
pub(crate) const ADDRESS_BITS: u64 =
    if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { u64::MAX };

/// Fills as much of `buffer` as the process has at the address, and says how much that is.
pub(crate) fn read(pid: u32, address: u64, buffer: &mut [u8]) -> usize {
    let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
    let pid = Pid::from_raw(pid.cast_signed());
    process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote).unwrap_or(0)
}

/// Where a thread is that does not run.
#[derive(PartialEq)]
pub(crate) struct Rest {
    pub instruction: u64,
    pub stack: u64,
    /// A system call's number and arguments, or -1, and then those two.
    line: String,
}

impl Rest {
    /// `None` if it runs, or has gone.
    pub fn of(pid: u32, tid: u32) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")).ok()?;
        let number = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let mut words = line.split_whitespace().rev().map(number);
        let (instruction, stack) = (words.next()??, words.next()??);
        Some(Self { instruction, stack, line })
    }

    /// A thread that was frozen in its own code is not.
    pub fn is_in_system_call(&self) -> bool {
        !self.line.starts_with('-')
    }
}

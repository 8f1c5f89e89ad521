//! The kernel's own count of the runs of a process's BPF programs.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::unistd::Pid;

const BPF_ENABLE_STATS: libc::c_int = 32;
const BPF_STATS_RUN_TIME: u32 = 0;

/// The kernel counts runs for as long as this exists. That adds two clock readings to each.
pub struct HitCounter {
    _enabled: OwnedFd,
}

impl HitCounter {
    pub fn enable() -> Result<Self> {
        let kind = BPF_STATS_RUN_TIME;
        // SAFETY: the command's attributes are this one word, which outlives the call.
        let fd = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &raw const kind, size_of_val(&kind))
        };
        let fd = Errno::result(fd).context("cannot count the runs of BPF programs")?;
        // SAFETY: the call has just returned the descriptor, so nothing else owns it.
        Ok(Self { _enabled: unsafe { OwnedFd::from_raw_fd(fd as i32) } })
    }

    /// The runs so far of all programs that the process holds.
    pub fn runs(&self, pid: Pid) -> Result<u64> {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo"))?;
        let infos = descriptors.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok());
        // A program can have several descriptors.
        let programs: HashMap<u64, u64> = infos
            .filter_map(|info| field(&info, "prog_id:").zip(field(&info, "run_cnt:")))
            .collect();
        programs.into_values().reduce(|a, b| a + b).context("the agent holds no BPF program")
    }
}

fn field(info: &str, name: &str) -> Option<u64> {
    info.lines().find_map(|line| line.strip_prefix(name))?.trim().parse().ok()
}

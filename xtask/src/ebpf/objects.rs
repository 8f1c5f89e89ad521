//! Which BPF objects there are, and where they are kept.

use std::path::PathBuf;

use crate::host;

pub const TARGET: &str = "bpfel-unknown-none";
/// The machines whose registers the programs can read.
pub const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

pub fn workspace() -> PathBuf {
    host::repository().join("ebpf")
}

pub fn object_path(arch: &str) -> PathBuf {
    workspace().join(format!("objects/lockstep-{arch}.bpf.o"))
}

//! `cargo xtask lint`.

use anyhow::Result;

use crate::ebpf::{ARCHITECTURES, Tools};
use crate::shell::{Run, cargo, step};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

/// Checks both workspaces.
pub fn everything() -> Result<()> {
    step("Linting the workspace");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    // Clippy would have to build libFuzzer, and every dependency again.
    cargo().args(["fmt", "--check", "--manifest-path", crate::fuzz::MANIFEST]).run()?;
    cargo()
        .args(["clippy", "--locked", "--workspace", "--all-targets"])
        .args(DENY_WARNINGS)
        .run()?;
    bpf_programs()
}

/// Checks the BPF programs, as they are compiled for each architecture.
pub fn bpf_programs() -> Result<()> {
    step("Linting the BPF programs");
    cargo().args(["fmt", "--check", "--manifest-path", "ebpf/Cargo.toml"]).run()?;
    let tools = Tools::fetch()?;
    ARCHITECTURES
        .into_iter()
        .try_for_each(|arch| tools.cargo("clippy", arch)?.args(DENY_WARNINGS).run())
}

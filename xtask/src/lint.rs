//! `cargo xtask lint`.

use anyhow::Result;

use crate::ebpf::{ARCHITECTURES, Tools};
use crate::shell::{RunCommand, cargo, step};
use crate::std_source::{allow_build_std, fetch_library_source};
use crate::{apt, host, layers};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

/// Checks both workspaces.
pub fn everything() -> Result<()> {
    layers::check()?;
    step("Linting the workspace");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    // Only check the fuzzer's format: clippy would have to build libFuzzer, and every dependency
    // again.
    cargo().args(["fmt", "--check", "--manifest-path", crate::fuzz::MANIFEST]).run()?;
    cargo()
        .args(["clippy", "--locked", "--workspace", "--all-targets"])
        .args(DENY_WARNINGS)
        .run()?;
    if std::env::consts::ARCH != "aarch64" {
        arm64_programs()?;
    }
    bpf_programs()
}

/// Checks the three products as they are compiled for arm64. The standard library is built from
/// the source that the BPF programs need anyway, so this works without rustup too.
fn arm64_programs() -> Result<()> {
    step("Linting the programs for arm64");
    // Two dependencies have C code, which needs a cross compiler.
    if host::which("aarch64-linux-gnu-gcc").is_none() {
        apt::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    }
    let mut clippy = cargo();
    clippy.args(["clippy", "--locked", "--target", "aarch64-unknown-linux-gnu", "-Zbuild-std"]);
    allow_build_std(&mut clippy, &fetch_library_source()?);
    clippy.args(DENY_WARNINGS).run()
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

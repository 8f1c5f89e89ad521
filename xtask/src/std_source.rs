//! The source of Rust's standard library, for targets that the toolchain has no build of.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::shell::{RunCommand, rustc, step};
use crate::{conda, host};

const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

/// Lets a stable cargo take `-Zbuild-std`, with the source in `library`.
pub fn allow_build_std(cargo: &mut Command, library: &Path) {
    cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
}

/// Finds the source, and installs it if it is missing.
pub fn fetch_library_source() -> Result<PathBuf> {
    let is_whole = |library: &Path| library.join("Cargo.lock").exists();
    let component = Path::new(&rustc(&["--print", "sysroot"])?).join(LIBRARY_SOURCE);
    if is_whole(&component) {
        return Ok(component);
    }
    let banner = rustc(&["--version"])?;
    let version = banner.split(' ').nth(1).context("rustc printed no version")?;
    let prefix = host::cache()?.join(format!("rust-src-{version}"));
    let packaged = prefix.join(LIBRARY_SOURCE);
    if is_whole(&packaged) {
        return Ok(packaged);
    }

    step("Fetching the source of Rust's standard library");
    let added = Command::new("rustup").args(["component", "add", "rust-src"]).read();
    if is_whole(&component) {
        return Ok(component);
    }
    if host::which("micromamba").is_some() {
        conda::create_prefix(&prefix, &[&format!("rust-src={version}")])?;
        return Ok(packaged);
    }
    let reason =
        added.err().map_or("rustup does not manage this Rust".into(), |e| format!("{e:#}"));
    bail!("install rust-src for Rust {version}, by rustup or as a system package: {reason}")
}

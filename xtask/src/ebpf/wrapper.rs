//! Runs xtask as `RUSTC_WRAPPER`, to make the BPF objects the same on every machine.
//!
//! Cargo derives `-C metadata` from, among other things, where a package and its dependencies
//! came from. The value seeds the hashes in symbol names, and through them the order of functions.
//! We replace it with the package's name and version.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use super::objects::TARGET;

const REQUEST: &str = "LOCKSTEP_XTASK_WRAPS_RUSTC";

/// Makes `cargo` call rustc through this program.
pub fn install(cargo: &mut Command) {
    // Unlike the executable's own path, this one stays valid if another cargo rebuilds xtask.
    cargo.env("RUSTC_WRAPPER", format!("/proc/{}/exe", std::process::id())).env(REQUEST, "1");
}

/// Whether cargo started this process in place of rustc.
pub fn is_requested() -> bool {
    env::var_os(REQUEST).is_some()
}

/// Executes the compiler that cargo asked for, with `-C metadata` replaced.
pub fn exec_rustc() -> Result<Infallible> {
    let mut words = env::args_os().skip(1);
    let rustc = words.next().context("expected the path of rustc")?;
    let mut arguments: Vec<OsString> = words.collect();
    if let (Ok(name), Ok(version)) = (env::var("CARGO_PKG_NAME"), env::var("CARGO_PKG_VERSION"))
        && arguments.iter().any(|argument| argument == TARGET)
    {
        for argument in &mut arguments {
            if argument.as_encoded_bytes().starts_with(b"metadata=") {
                *argument = format!("metadata={name}-{version}").into();
            }
        }
    }
    Err(Command::new(rustc).args(arguments).exec()).context("cannot start rustc")
}

//! The tools that compile Rust to BPF on a stable toolchain, and how to call them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::objects::{TARGET, workspace};
use super::wrapper;
use crate::host;
use crate::shell::{RunCommand, cargo, rustc, step};
use crate::std_source::{allow_build_std, fetch_library_source};

const LINKER_VERSION: &str = "0.10.4";

/// The linker, and the source of `core`, which Rust does not ship compiled for BPF.
pub struct Tools {
    linker: PathBuf,
    library: PathBuf,
}

impl Tools {
    /// Finds the tools, and installs those that are missing.
    pub fn fetch() -> Result<Self> {
        Ok(Self { library: fetch_library_source()?, linker: fetch_linker()? })
    }

    /// Builds the programs for one architecture and returns the object.
    pub fn compile(&self, arch: &str) -> Result<Vec<u8>> {
        self.cargo("build", arch)?.run()?;
        let object = target_directory(arch).join(TARGET).join("release/lockstep-ebpf");
        fs::read(&object).with_context(|| format!("cannot read {}", object.display()))
    }

    /// A cargo command, such as `build` or `clippy`, set up for the BPF workspace.
    pub fn cargo(&self, subcommand: &str, arch: &str) -> Result<Command> {
        let mut cargo = cargo();
        cargo.current_dir(workspace());
        cargo.args([subcommand, "--release", "--target", TARGET, "-Zbuild-std=core"]);
        cargo.arg("--target-dir").arg(target_directory(arch));
        // The caller's own profile settings would change the bytes.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"CARGO_PROFILE_") {
                cargo.env_remove(name);
            }
        }
        allow_build_std(&mut cargo, &self.library);
        cargo
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
            .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &self.linker)
            .env("CARGO_ENCODED_RUSTFLAGS", self.flags(arch)?.join("\x1f"));
        wrapper::install(&mut cargo);
        Ok(cargo)
    }

    fn flags(&self, arch: &str) -> Result<Vec<String>> {
        let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
        let mut flags = vec![
            format!("--cfg=bpf_target_arch=\"{arch}\""),
            remap(&workspace(), "ebpf"),
            remap(&self.library, "library"),
        ];
        flags.extend(registry_directories()?.iter().map(|registry| remap(registry, "crates")));
        Ok(flags)
    }
}

/// Everything besides the source that decides the objects' bytes.
pub fn versions() -> Result<String> {
    let (rustc, host) = (rustc(&["--version"])?, rustc(&["--print", "host-tuple"])?);
    Ok(format!("{rustc} on {host}, bpf-linker {LINKER_VERSION}"))
}

/// Each architecture has its own target directory. Their flags differ, so a shared one would
/// rebuild `core` every time.
fn target_directory(arch: &str) -> PathBuf {
    workspace().join("target").join(arch)
}

/// The directories of the unpacked dependencies. Their names depend on the registry mirror, so they
/// must not reach the objects.
fn registry_directories() -> Result<Vec<PathBuf>> {
    let listing =
        cargo().current_dir(workspace()).args(["metadata", "--format-version=1"]).read()?;
    let metadata: serde_json::Value = serde_json::from_str(&listing)?;
    let packages = metadata["packages"].as_array().context("cargo metadata lists no packages")?;
    let mut directories: Vec<PathBuf> = packages
        .iter()
        .filter(|package| !package["source"].is_null())
        .filter_map(|package| Path::new(package["manifest_path"].as_str()?).ancestors().nth(2))
        .map(Path::to_owned)
        .collect();
    directories.sort();
    directories.dedup();
    Ok(directories)
}

fn fetch_linker() -> Result<PathBuf> {
    let root = host::cache()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        step(format!("Installing bpf-linker in {}; this takes a minute, once", root.display()));
        cargo()
            .args(["install", "bpf-linker", "--locked", "--version", LINKER_VERSION, "--root"])
            .arg(&root)
            // LLVM does the work, so optimising the rest would only make this slower.
            .envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_DEBUG", "0")])
            .run()?;
    }
    Ok(linker)
}

//! `cargo xtask build-ebpf`. The objects are committed, so that a plain `cargo build` needs none
//! of the tools that make them.

mod objects;
mod record;
mod tools;
pub mod wrapper;

use std::fs;

use anyhow::{Context, Result, ensure};

pub use self::objects::ARCHITECTURES;
use self::objects::{object_path, workspace};
use self::record::BuildRecord;
pub use self::tools::Tools;
use crate::shell::step;

const REMEDY: &str = "run `cargo xtask build-ebpf` and commit ebpf/objects";

/// Rebuilds the objects and records what they were made from.
pub fn build() -> Result<()> {
    let tools = Tools::fetch()?;
    fs::create_dir_all(workspace().join("objects"))?;
    for arch in ARCHITECTURES {
        let (object, path) = (tools.compile(arch)?, object_path(arch));
        // Rewriting the same bytes would rebuild every crate that embeds them.
        if fs::read(&path).ok().as_ref() != Some(&object) {
            fs::write(&path, &object)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        step(format!("{}: {} bytes", path.display(), object.len()));
    }
    BuildRecord::of_checkout()?.save()
}

/// Fails unless the committed objects come from the committed source.
pub fn check() -> Result<()> {
    let recorded = BuildRecord::load().context(REMEDY)?;
    let found = BuildRecord::of_checkout().context(REMEDY)?;
    ensure!(recorded.sources == found.sources, "the BPF source has changed: {REMEDY}");
    ensure!(recorded.objects == found.objects, "the BPF objects were altered: {REMEDY}");
    if recorded.toolchain != found.toolchain {
        step(format!(
            "The BPF objects match their source by digest. Comparing bytes needs {}",
            recorded.toolchain
        ));
        return Ok(());
    }
    let tools = Tools::fetch()?;
    for arch in ARCHITECTURES {
        let same = tools.compile(arch)? == fs::read(object_path(arch))?;
        ensure!(same, "the {arch} BPF object is not what its source compiles to: {REMEDY}");
    }
    step("The BPF objects match their source byte for byte");
    Ok(())
}

//! Packages from conda-forge.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::RunCommand;

/// Installs conda-forge packages in a new prefix.
pub fn create_prefix(prefix: &Path, packages: &[&str]) -> Result<()> {
    let created = Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(packages)
        .read();
    if created.is_err() {
        // Remove a partial prefix, or the next run would take it as complete.
        let _ = fs::remove_dir_all(prefix);
    }
    created.map(drop)
}

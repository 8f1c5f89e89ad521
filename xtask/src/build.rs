//! Building with cargo, and finding what it built.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::shell::{RunCommand, cargo};

/// The programs that one `cargo build` made.
pub struct Built(Vec<Artifact>);

#[derive(Deserialize)]
struct Artifact {
    executable: PathBuf,
    target: CargoTarget,
    profile: CargoProfile,
}

#[derive(Deserialize)]
struct CargoTarget {
    name: String,
}

#[derive(Deserialize)]
struct CargoProfile {
    test: bool,
}

/// Runs `cargo build` with these arguments.
pub fn build(arguments: &[&str]) -> Result<Built> {
    let mut cargo = cargo();
    cargo.args(["build", "--message-format=json-render-diagnostics"]).args(arguments);
    let messages = cargo.stderr(Stdio::inherit()).read()?;
    Ok(Built(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
}

impl Built {
    /// The directory with `lockstep`, `node-agent` and the PMPI library.
    pub fn products(&self) -> Result<&Path> {
        self.find("lockstep", false)?.parent().context("lockstep is in no directory")
    }

    /// The binary that holds a target's tests.
    pub fn test(&self, name: &str) -> Result<&Path> {
        self.find(name, true)
    }

    fn find(&self, name: &str, test: bool) -> Result<&Path> {
        let found = self.0.iter().find(|it| it.target.name == name && it.profile.test == test);
        Ok(&found.with_context(|| format!("cargo built no program named {name}"))?.executable)
    }
}

//! Reads the files in which a job's keeper describes the job.

use std::path::Path;

use anyhow::{Context, Result};
use lockstep_agent::keeper::ALLOCATION_VARIABLE;
use lockstep_model::Allocation;
use serde::de::DeserializeOwned;

/// The nodes and cores of the job that this process is in.
pub fn allocation() -> Result<Allocation> {
    let path = std::env::var_os(ALLOCATION_VARIABLE).context("this works only inside a job")?;
    read_json(path.as_ref())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(serde_json::from_slice(&text)?)
}

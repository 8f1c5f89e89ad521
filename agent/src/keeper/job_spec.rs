//! What an agent tells a new keeper.

use std::path::PathBuf;

use lockstep_model::{LaunchRequest, OsText};
use serde::{Deserialize, Serialize};

use super::confinement::Cgroups;

/// The job that a keeper is to run, and where on this node its files and cgroups go.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct JobSpec {
    pub(super) request: LaunchRequest,
    /// The directory for the keeper's socket and the files that describe the job.
    pub(super) directory: PathBuf,
    /// The directory for the job's own temporary files.
    pub(super) scratch: PathBuf,
    pub(super) cgroups: Cgroups,
    pub(super) shim_socket: OsText,
    /// The PMPI library, if the job must load it to be observed.
    pub(super) preload: Option<PathBuf>,
    /// The agent's own [device variables](lockstep_launcher::variables::names_devices).
    pub(super) devices: Vec<(OsText, OsText)>,
}

//! How Lockstep starts the ranks of a job that was submitted with `-n`.

use serde::{Deserialize, Serialize};

use crate::map_rules::MapRules;
use crate::os_text::OsText;

/// What `submit` leaves for the launch to do, once the job's nodes and cores are known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLaunch {
    /// The launcher that the user named. `None` takes the one of the program's MPI library.
    pub mpirun: Option<OsText>,
    /// `None` fills each node's cores with consecutive ranks.
    pub mapping: Option<JobMapping>,
}

/// How to map a submitted job's ranks onto its nodes and cores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobMapping {
    /// The ranks of the first program. Each later one has its own `-n` in the job's command.
    pub first_program_ranks: u32,
    /// The slots of each node, if the job is oversubscribed and the user limited them.
    pub slots: Option<u32>,
    /// The mapping and binding.
    pub rules: MapRules,
    /// The earlier run whose traffic tells which ranks belong close together.
    pub traffic: Option<TrafficSource>,
}

/// A job in a stored report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficSource {
    /// The report's file.
    pub report: OsText,
    /// The job's id. `None` takes the report's only job that has traffic.
    pub job: Option<u64>,
}

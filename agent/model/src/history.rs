//! Wasted core time over many jobs. The field names are those of `lockstep history --json`.

use serde::{Deserialize, Serialize};

/// What each row of a history stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the variants are Slurm's words")]
pub enum Grouping {
    Job,
    User,
    Account,
    Program,
}

impl Grouping {
    /// Every grouping, in the order of the page.
    pub const ALL: [Self; 4] = [Self::User, Self::Account, Self::Program, Self::Job];

    /// The name in flags and headings.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::User => "user",
            Self::Account => "account",
            Self::Program => "program",
        }
    }
}

/// Which history to make.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryRequest {
    /// Only jobs that ended at or after this Unix time.
    pub since: f64,
    /// What each row stands for.
    pub by: Grouping,
    /// The most rows.
    pub limit: usize,
}

/// The jobs that a user may see, by their waste.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// What each row stands for.
    pub by: Grouping,
    /// The most wasted first.
    pub rows: Vec<HistoryRow>,
    /// How many more rows there are beyond the limit.
    pub omitted: usize,
    /// All jobs together, also those of omitted rows.
    pub total: HistoryRow,
}

/// The core time of some jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HistoryRow {
    /// The job's id as `sacct` shows it, or the name of the user, account or program.
    pub key: String,
    /// In the row of one job, its user and its program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// See `user`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// The number of jobs. Each run of a requeued job counts.
    pub jobs: u64,
    /// How many of them lack ranks or time, so that the hours are lower bounds.
    pub incomplete_jobs: u64,
    /// The core time in which the jobs were not stopped.
    pub core_hours: f64,
    /// The share of it that went to computing.
    pub useful: f64,
    /// The rest of it, less the time that is unknown.
    pub wasted_core_hours: f64,
    /// The part of that in which jobs hung until they ended.
    pub hung_core_hours: f64,
    /// The core-hours in which scavenger jobs ran on these jobs' cores.
    pub lent_core_hours: f64,
    /// The core-hours in which these jobs ran as scavengers on other jobs' cores.
    pub borrowed_core_hours: f64,
    /// How much longer the jobs that lent took meanwhile, weighted by their cores.
    pub slowdown: Option<f64>,
    /// The range that holds the true slowdown 19 times in 20.
    pub slowdown_range: Option<[f64; 2]>,
    /// A forecast of the core-hours that the jobs which had no scavenger could have lent.
    pub lendable_core_hours: f64,
    /// The main problem of the jobs that wasted most.
    pub main_cause: Option<String>,
}

//! What an agent can be asked about running jobs, by a user of its node or through a controller.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::errors::QueryError;
use crate::inspection::Inspection;
use crate::{JobId, JobTotals, Phase};

/// A question. The daemons have chosen the jobs that it is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// The figures so far of those that run.
    Live,
    /// The same in all detail, and of those that have lately ended too.
    Report,
    /// What the ranks of the one that runs do, when they are watched for this long.
    Inspection(Duration),
}

/// One node's answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// To [`Query::Live`] and [`Query::Report`].
    Jobs(Vec<LiveJob>),
    /// To [`Query::Inspection`], with the name of the job if the node has it.
    Inspection(Option<(String, Inspection)>),
}

/// Each node's name, with its answer.
pub type NodeAnswers = Vec<(String, Result<Answer, QueryError>)>;

/// A job's ranks on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveJob {
    /// The agent's name for it, as in its metrics.
    pub local: String,
    /// The controller's, if there is one. It joins the job's parts on several nodes.
    pub job: Option<JobId>,
    /// Its user.
    pub uid: u32,
    /// Whether it has ended.
    pub ended: bool,
    totals: JobTotals,
    /// Each rank's. Reports leave them out, so they travel apart.
    phases: Vec<Phase>,
}

impl LiveJob {
    /// Packs a job for the way.
    pub fn new(
        local: String,
        job: Option<JobId>,
        uid: u32,
        ended: bool,
        totals: JobTotals,
    ) -> Self {
        let phases = totals.ranks.iter().map(|rank| rank.phase).collect();
        Self { local, job, uid, ended, totals, phases }
    }

    /// What users call it: the controller's id, or else the agent's name.
    pub fn name(&self) -> String {
        self.job.map_or_else(|| self.local.clone(), |id| id.to_string())
    }

    /// Its figures, with each rank's phase.
    pub fn into_totals(mut self) -> JobTotals {
        self.totals.ranks.iter_mut().zip(self.phases).for_each(|(rank, phase)| rank.phase = phase);
        self.totals
    }
}

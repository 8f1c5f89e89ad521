//! The `/jobs` page. Any local user can read it, so it says nothing of single ranks.

use lockstep_model::{Efficiency, JobSummary, Route, Unobserved};
use lockstep_observe::JobView;
use serde::Serialize;

#[derive(Serialize)]
pub struct Entry {
    pub job_id: String,
    pub uid: u32,
    pub ended: bool,
    pub program: Option<String>,
    pub probe: Option<Route>,
    pub ranks: usize,
    pub efficiency: Option<Efficiency>,
    pub exact: bool,
    pub unobserved: Vec<Unobserved>,
}

impl Entry {
    pub fn of(job: &JobView, summary: &JobSummary) -> Self {
        let totals = &job.totals;
        Self {
            job_id: job.id.clone(),
            uid: job.uid,
            ended: job.ended,
            program: totals.program.clone(),
            probe: totals.route,
            ranks: summary.ranks,
            efficiency: summary.efficiency,
            exact: summary.accuracy.is_exact(),
            unobserved: totals.unobserved.clone(),
        }
    }
}

pub fn render<'a>(entries: impl Iterator<Item = &'a Entry>) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Listing<'a> {
        schema: u32,
        jobs: Vec<&'a Entry>,
    }
    Ok(serde_json::to_string(&Listing { schema: 1, jobs: entries.collect() })? + "\n")
}

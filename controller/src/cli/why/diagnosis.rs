//! The result of `why`, and its JSON form.

use lockstep_model::inspection::{Inspection, RankInspection};
use lockstep_model::verdict::{HangDiagnosis, Verdict};
use serde::Serialize;

use super::words;

/// The inspection of a job, and the diagnosis of each of its MPI worlds.
pub struct JobDiagnosis {
    /// The job's name, if an agent or a controller did the inspection.
    pub job: Option<String>,
    pub inspection: Inspection,
    /// The diagnoses, most serious first. There is at least one.
    pub worlds: Vec<HangDiagnosis>,
    /// Nodes that did not answer, with the reasons.
    pub silent: Vec<(String, String)>,
}

impl JobDiagnosis {
    pub fn new(job: Option<String>, inspection: Inspection, silent: Vec<(String, String)>) -> Self {
        Self { job, worlds: HangDiagnosis::all(&inspection), inspection, silent }
    }

    pub fn to_json(&self) -> WhyJson<'_> {
        let Self { job, inspection, worlds, silent } = self;
        let mut ranks: Vec<_> = inspection.ranks.iter().collect();
        ranks.sort_by_key(|rank| (rank.world, rank.rank));
        WhyJson {
            schema: 1,
            job,
            program: &inspection.program,
            verdict: worlds[0].verdict,
            summary: words::summary(&worlds[0]),
            watched_s: inspection.watched_s,
            worlds,
            ranks,
            silent_nodes: silent.iter().map(|(node, _)| &**node).collect(),
        }
    }
}

/// The document that `why --json` prints. Its field names are public.
#[derive(Serialize)]
pub struct WhyJson<'a> {
    schema: u32,
    job: &'a Option<String>,
    program: &'a Option<String>,
    verdict: Verdict,
    summary: String,
    watched_s: f64,
    worlds: &'a [HangDiagnosis],
    ranks: Vec<&'a RankInspection>,
    silent_nodes: Vec<&'a str>,
}

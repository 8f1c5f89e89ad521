//! The report, as it is written in JSON. `docs/report.md` describes every field.

use std::time::Duration;

use lockstep_model::{Efficiency, Exit, JobResult, RankTotals, Route, Unobserved};
use serde::{Deserialize, Serialize, Serializer};

use crate::advice;
use crate::command::JobCommand;
use crate::json::read as stored;
use crate::sharing::SharingReport;

/// It rises when a field goes or changes its meaning, and not when one is added.
pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    #[serde(flatten)]
    pub sharing: SharingReport,
    #[serde(default)]
    pub wall_s: f64,
    #[serde(serialize_with = "with_verdicts")]
    pub jobs: Vec<JobReport>,
}

impl Report {
    pub fn new(sharing: SharingReport, wall: Duration, jobs: Vec<JobReport>) -> Self {
        Self { schema: SCHEMA, sharing, wall_s: wall.as_secs_f64(), jobs }
    }
}

/// A verdict follows from the figures, so it is written for scripts and never read back.
fn with_verdicts<S: Serializer>(jobs: &[JobReport], to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Judged<'a> {
        #[serde(flatten)]
        verdict: advice::JobVerdict,
        #[serde(flatten)]
        job: &'a JobReport,
    }
    to.collect_seq(jobs.iter().map(|job| Judged { verdict: advice::JobVerdict::of(job), job }))
}

/// Fields with a default are those that a report made by another tool may leave out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    #[serde(default)]
    pub id: u64,
    pub name: String,
    #[serde(default)]
    pub command: String,
    /// `None` while it runs, and if another program started it.
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    /// What the controller has to say, such as that a node was lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    pub wall_s: f64,
    #[serde(default)]
    pub frozen_s: f64,
    #[serde(default)]
    pub parked_s: f64,
    #[serde(default)]
    pub interactive: bool,
    #[serde(default)]
    pub stop_with: String,
    pub probe: Option<Route>,
    pub overhead: Option<f64>,
    pub efficiency: Option<Efficiency>,
    #[serde(default = "stored::yes")]
    pub exact: bool,
    pub world_size: Option<u32>,
    #[serde(default)]
    pub unobserved: Vec<Unobserved>,
    #[serde(deserialize_with = "stored::ranks")]
    pub ranks: Vec<RankTotals>,
}

impl JobReport {
    pub fn new(command: &JobCommand, end: &JobResult) -> Self {
        let totals = &end.totals;
        let mut report = Self {
            id: end.job.0,
            name: totals.program.clone().unwrap_or_else(|| command.base_name()),
            command: command.to_string(),
            exit_code: end.exit.map(Exit::code),
            signal: match end.exit {
                Some(Exit::Signal(signal)) => Some(signal),
                Some(Exit::Code(_)) | None => None,
            },
            note: None,
            wall_s: end.wall.as_secs_f64(),
            frozen_s: end.frozen.as_secs_f64(),
            parked_s: totals.ranks.iter().fold(0.0, |sum, rank| sum + rank.parked_s),
            interactive: end.description.is_interactive(),
            stop_with: end.description.stop().to_string(),
            probe: totals.route.filter(|_| !totals.ranks.is_empty()),
            overhead: totals.overhead(),
            efficiency: Efficiency::of(&totals.ranks),
            exact: false,
            world_size: totals.world_size,
            unobserved: totals.unobserved.clone(),
            ranks: totals.ranks.clone(),
        };
        report.exact = report.is_complete() && report.ranks.iter().all(|rank| rank.exact);
        report
    }

    /// How many ranks of the largest world left no trace on this machine.
    pub fn unseen_ranks(&self) -> usize {
        let worlds = self.ranks.chunk_by(|a, b| a.world == b.world);
        let seen = worlds.map(<[_]>::len).max().unwrap_or(0) + self.unobserved.len();
        (self.world_size.unwrap_or(0) as usize).saturating_sub(seen)
    }

    /// Whether every rank was observed from its start.
    pub fn is_complete(&self) -> bool {
        self.unobserved.is_empty()
            && self.unseen_ranks() == 0
            && !self.ranks.iter().any(|rank| rank.partial)
    }
}

#[cfg(test)]
mod tests {
    use lockstep_sched::Policy;
    use serde_json::{Value, json};

    use super::*;
    use crate::samples::{account, job, rank, totals};

    #[test]
    fn a_command_that_is_not_mpi_has_nulls_and_no_zeros() {
        let job = json!(job("/bin/sleep 4", Vec::new(), |_| {}));
        assert_eq!((&job["name"], &job["ranks"]), (&json!("sleep"), &json!([])));
        for field in ["probe", "overhead", "efficiency", "world_size"] {
            assert_eq!(job.get(field), Some(&Value::Null), "{field}");
        }
    }

    #[test]
    fn a_job_is_exact_only_if_nothing_is_missing_or_estimated() {
        let exact = |change: fn(&mut JobResult)| job("x", vec![rank(0, 1.0)], change).exact;
        assert!(exact(|_| {}));
        assert!(!exact(|end| end.totals.ranks[0].exact = false));
        assert!(!exact(|end| end.totals.ranks[0].partial = true));
        assert!(!exact(|end| end.totals.world_size = Some(2)));
    }

    #[test]
    fn the_manual_describes_every_field() {
        fn check(value: &Value) {
            let manual = include_str!("../../../docs/report.md");
            value.as_array().into_iter().flatten().for_each(check);
            for (key, inner) in value.as_object().into_iter().flatten() {
                assert!(key.starts_with("MPI_") || manual.contains(&format!("`{key}`")), "{key}");
                check(inner);
            }
        }
        let sharing = SharingReport::new(Policy::Adaptive, Duration::ZERO, None)
            .after(Some(&account()), Some(totals()));
        check(&json!(Report::new(
            sharing,
            Duration::ZERO,
            vec![job("x", vec![rank(0, 0.0), rank(1, 3.0)], |_| {})]
        )));
    }
}

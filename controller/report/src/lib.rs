//! The report, as it is written in JSON. `docs/report.md` describes every field.

#![allow(missing_docs, reason = "not yet documented")]

pub mod advice;
pub mod analysis;
mod command;
pub mod compare;
mod destination;
pub mod html;
mod pftrace;
mod sharing;
mod stored;
pub mod summary;

use std::time::Duration;

pub use command::JobCommand;
pub use destination::Destination;
use lockstep_model::{Efficiency, Exit, JobResult, RankTotals, Route, Unobserved};
use serde::{Deserialize, Serialize, Serializer};
pub use sharing::Sharing;

/// It rises when a field goes or changes its meaning, and not when one is added.
const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    #[serde(flatten)]
    pub sharing: Sharing,
    #[serde(default)]
    pub wall_s: f64,
    #[serde(serialize_with = "with_verdicts")]
    pub jobs: Vec<JobReport>,
}

impl Report {
    pub fn new(sharing: Sharing, wall: Duration, jobs: Vec<JobReport>) -> Self {
        Self { schema: SCHEMA, sharing, wall_s: wall.as_secs_f64(), jobs }
    }
}

/// A verdict follows from the figures, so it is written for scripts and never read back.
fn with_verdicts<S: Serializer>(jobs: &[JobReport], to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Judged<'a> {
        #[serde(flatten)]
        verdict: advice::Verdict,
        #[serde(flatten)]
        job: &'a JobReport,
    }
    to.collect_seq(jobs.iter().map(|job| Judged { verdict: advice::Verdict::of(job), job }))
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

/// Reports for tests, here and in the crates that read reports.
#[doc(hidden)]
pub mod samples {
    use lockstep_model::{CallTotals, JobId, JobTotals, SharingTotals};
    use lockstep_sched::{Account, Mode};

    use super::*;

    /// A job that ran for 4.12 s, with these ranks.
    pub fn job(
        command: &str,
        ranks: Vec<RankTotals>,
        change: impl Fn(&mut JobResult),
    ) -> JobReport {
        let is_mpi = !ranks.is_empty();
        let totals = JobTotals {
            program: is_mpi.then(|| "lmp".into()),
            route: is_mpi.then_some(Route::Ebpf),
            world_size: is_mpi.then_some(ranks.len() as u32),
            ranks,
            ..JobTotals::default()
        };
        let (wall, frozen) = (Duration::from_millis(4120), Duration::ZERO);
        let mut end = JobResult {
            job: JobId(1),
            exit: Some(Exit::Code(0)),
            trouble: None,
            wall,
            frozen,
            description: Default::default(),
            totals,
        };
        change(&mut end);
        JobReport::new(&JobCommand::Shell(command.into()), &end)
    }

    /// Of 4.2 s, most spent in sharing.
    pub fn account() -> Account {
        let modes = [(Mode::Sharing, 3600), (Mode::Measuring, 200), (Mode::Uncontended, 400)];
        let modes = modes.map(|(mode, ms)| (mode, Duration::from_millis(ms))).into();
        Account { modes, trials: 1, failed_trials: 0, gained_s: 2.1 }
    }

    pub fn totals() -> SharingTotals {
        let mut totals = SharingTotals { parks: 352, missed_deadlines: 2, ..Default::default() };
        totals.add_switch(Duration::from_micros(90));
        totals
    }

    /// A rank that ran for 4 s.
    pub fn rank(rank: u32, mpi_s: f64) -> RankTotals {
        let call = |count, share: f64, bytes| CallTotals {
            count,
            time_s: mpi_s * share,
            bytes,
            exact: true,
            at_least: false,
        };
        let calls = [
            ("MPI_Send".into(), call(8130, 0.75, Some(96_000_000))),
            ("MPI_Wait".into(), call(12, 0.25, None)),
        ];
        RankTotals {
            rank,
            host: "n1".into(),
            wall_s: 4.0,
            mpi_s,
            overhead_s: 0.016,
            exact: true,
            finalized: true,
            calls: calls.into(),
            ..RankTotals::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstep_sched::Policy;
    use serde_json::{Value, json};

    use super::samples::{account, job, rank, totals};
    use super::*;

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
        let sharing = Sharing::new(Policy::Adaptive, Duration::ZERO, None)
            .after(Some(&account()), Some(totals()));
        check(&json!(Report::new(
            sharing,
            Duration::ZERO,
            vec![job("x", vec![rank(0, 0.0), rank(1, 3.0)], |_| {})]
        )));
    }
}

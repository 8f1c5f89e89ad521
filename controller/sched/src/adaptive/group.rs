//! The group of jobs that share a slot, and the test of whether that beats time slices.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_model::JobId;

use super::member::AdaptiveJob;
use super::window::Speed;

/// The length of a trial in running time. Only a clear failure ends it sooner.
const TRIAL_S: f64 = 0.5;

/// The sum of speeds that a trial must reach, and the sum that sharing must keep afterwards. Time
/// slices give 1.
const WORTH_STARTING: f64 = 1.1;
const WORTH_KEEPING: f64 = 1.05;

/// The fraction of its speed under time slices that every job must keep while sharing.
const NEARLY_FAIR: f64 = 0.9;

/// The allowance for running time that a measurement may have lost to system noise, or to arming
/// the probes.
const NOISE_S: f64 = 0.02;

/// Sharing cannot make a job this many times faster than alone, so such a speed means that the
/// job's behaviour has changed.
const IMPLAUSIBLE: f64 = 1.3;

/// Sharing lasts for this many times what it costs to measure the jobs alone again.
const REMEASURE_FACTOR: f64 = 150.0;

/// About how long it takes to measure one job alone.
const REMEASURE_S: f64 = 0.1;

/// Sharing that ends sooner than this counts as a failed trial, so that erratic jobs back off too.
const ESTABLISHED_S: f64 = 1.5;

#[derive(Clone, Debug, Default)]
pub(super) struct SharingGroup {
    pub jobs: BTreeSet<JobId>,
    /// How long the group has run, and how many seconds of work it has gained over time slices.
    running_s: f64,
    pub gained_s: f64,
}

pub(super) enum GroupDecision {
    Continue,
    /// The jobs' speeds alone are out of date, and must be measured again.
    Remeasure,
    /// The trial failed, and these jobs should leave the group.
    Failed(Vec<JobId>),
}

impl SharingGroup {
    pub fn new(jobs: BTreeSet<JobId>) -> Self {
        Self { jobs, ..Self::default() }
    }

    pub fn is_on_trial(&self) -> bool {
        self.running_s < TRIAL_S
    }

    pub fn is_established(&self) -> bool {
        self.running_s >= ESTABLISHED_S
    }

    /// Decides whether to go on sharing, after `running_s` more seconds of it.
    pub fn evaluate(
        &mut self,
        members: &BTreeMap<JobId, AdaptiveJob>,
        cores: u32,
        running_s: f64,
    ) -> GroupDecision {
        let members = || members.iter().filter(|(job, _)| self.jobs.contains(job));
        let speeds: Vec<(JobId, Speed)> = members().map(|(&job, it)| (job, it.speed())).collect();
        let total: f64 = speeds.iter().map(|(_, speed)| speed.value).sum();
        let needed = if self.is_on_trial() { WORTH_STARTING } else { WORTH_KEEPING };
        self.running_s += running_s;
        self.gained_s += (total - 1.0) * running_s;

        // During the trial, only a failure beyond the measurement error ends it.
        let noise = NOISE_S / self.running_s.min(TRIAL_S);
        let error = speeds.iter().map(|(_, speed)| speed.error.powi(2)).sum::<f64>().sqrt();
        let margin = if self.is_on_trial() { error + noise } else { 0.0 };
        let count = speeds.len() as f64;
        let starved = (speeds.iter())
            .filter(|(_, speed)| speed.value + speed.error + noise / count < NEARLY_FAIR / count)
            .min_by(|a, b| a.1.value.total_cmp(&b.1.value));
        let changed =
            speeds.iter().find(|(_, it)| it.by_calls > IMPLAUSIBLE + 2.0 * it.error + noise);
        let fails = starved.is_some() || total + margin < needed;

        if self.is_established() {
            let cost_s = REMEASURE_S * count * (1.0 - 1.0 / total);
            let is_due = self.running_s >= REMEASURE_FACTOR * cost_s;
            let ends = fails || changed.is_some() || is_due;
            return if ends { GroupDecision::Remeasure } else { GroupDecision::Continue };
        }
        if !fails && changed.is_none() {
            return GroupDecision::Continue;
        }
        if speeds.len() == 2 {
            return GroupDecision::Failed(self.jobs.iter().copied().collect());
        }
        // Drop only one job: the one that is starved or has changed, or else the one with the least
        // slack. The others may do well without it.
        let tightest = members().min_by(|a, b| a.1.slack(cores).total_cmp(&b.1.slack(cores)));
        let leaving = starved.or(changed).map(|(job, _)| job).or(tightest.map(|(job, _)| job));
        GroupDecision::Failed(leaving.copied().into_iter().collect())
    }
}

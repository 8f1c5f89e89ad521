//! The part of the report that says how the jobs shared their cores.

use std::time::Duration;

use lockstep_model::{FreezerKind, SharingTotals};
use lockstep_sched::{AdaptiveMode, AdaptiveStats, Policy};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// How the jobs shared their cores. Its fields are top-level fields of the JSON report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharingReport {
    /// The name of the sharing policy.
    #[serde(default = "no_policy")]
    pub policy: String,
    /// The length of a turn in seconds, if the policy has turns.
    pub slice_s: Option<f64>,
    /// The name of the freezer, if the policy freezes jobs.
    pub freezer: Option<String>,
    /// What the adaptive policy chose, if that was the policy.
    pub adaptive: Option<AdaptiveReport>,
    /// The time slicer's counters, if the policy freezes jobs.
    #[serde(rename = "freezing")]
    pub totals: Option<SharingTotals>,
}

impl SharingReport {
    /// Describes the settings with which jobs are shared.
    pub fn new(policy: Policy, slice: Duration, freezer: Option<FreezerKind>) -> Self {
        Self {
            policy: policy.name().into(),
            slice_s: policy.freezes().then_some(slice.as_secs_f64()),
            freezer: freezer.map(|kind| kind.name().into()),
            adaptive: None,
            totals: None,
        }
    }

    /// For jobs that did not share their cores.
    pub fn none() -> Self {
        Self::new(Policy::None, Duration::ZERO, None)
    }

    /// Adds what is known once the jobs have ended: the adaptive policy's choices and the time
    /// slicer's counters.
    pub fn after(self, stats: Option<&AdaptiveStats>, totals: Option<SharingTotals>) -> Self {
        Self { adaptive: stats.map(AdaptiveReport::new), totals, ..self }
    }
}

/// What the adaptive policy chose, and what came of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdaptiveReport {
    /// The modes that were used, the one with the most time first.
    pub modes: Vec<ModeTime>,
    /// How often a group of jobs began to run at once, with parking.
    pub trials: u32,
    /// How many of those trials were abandoned.
    pub failed_trials: u32,
    /// The estimated seconds saved over running in turn, if there was a trial and the estimate is more
    /// than `unmeasured_s`. It can be negative.
    #[serde(rename = "estimated_gain_s")]
    pub gained_s: Option<f64>,
    /// The seconds in which jobs ran side by side at speeds that were not measured.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unmeasured_s: f64,
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

/// The time that the adaptive policy spent in one mode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModeTime {
    #[serde(serialize_with = "by_name", deserialize_with = "from_name")]
    pub mode: AdaptiveMode,
    pub time_s: f64,
}

impl AdaptiveReport {
    fn new(stats: &AdaptiveStats) -> Self {
        let choice = |(&mode, time): (_, &Duration)| ModeTime { mode, time_s: time.as_secs_f64() };
        let mut modes: Vec<ModeTime> = stats.modes.iter().map(choice).collect();
        modes.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
        let AdaptiveStats { trials, failed_trials, gained_s, .. } = *stats;
        let unmeasured_s = stats.unmeasured.as_secs_f64();
        let gained_s = Some(gained_s).filter(|it| trials > 0 && it.abs() > unmeasured_s);
        Self { modes, trials, failed_trials, gained_s, unmeasured_s }
    }
}

impl ModeTime {
    /// What the policy did in this mode and why, for people.
    pub fn reason(&self) -> &'static str {
        match self.mode {
            AdaptiveMode::ShortOfMemory => "in turn: the jobs did not fit in memory together",
            AdaptiveMode::Unfreezable => "in turn: a busy job was starting, or could not be frozen",
            AdaptiveMode::Interactive => "priority: an interactive job had work",
            AdaptiveMode::Sharing => "sharing: jobs left the cores unused while they waited",
            AdaptiveMode::Measuring => "slices: to measure each job's speed alone",
            AdaptiveMode::NoGain => "slices: sharing was tried and did not pay",
            AdaptiveMode::TightlyCoupled => {
                "slices: a job's calls were too frequent, or not counted"
            }
            AdaptiveMode::NeedsNotice => "slices: a job must be told before it is stopped",
            AdaptiveMode::LittleWaiting => "slices: no job waited much",
            AdaptiveMode::Sleeping => "no turns: a job slept",
            AdaptiveMode::Uncontended => "no turns: at most one job could be frozen",
        }
    }
}

fn no_policy() -> String {
    Policy::None.name().into()
}

fn from_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<AdaptiveMode, D::Error> {
    let name = String::deserialize(deserializer)?;
    let mode = AdaptiveMode::ALL.into_iter().find(|mode| mode.name() == name);
    mode.ok_or_else(|| de::Error::custom(format_args!("unknown mode {name:?}")))
}

fn by_name<S: Serializer>(mode: &AdaptiveMode, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(mode.name())
}

//! Statistics of what the adaptive policy chose, and why.

use std::collections::BTreeMap;
use std::time::Duration;

/// What the policy is doing, and why. If different jobs give different reasons, the first variant
/// counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdaptiveMode {
    /// One job goes first, since the jobs do not fit in memory together.
    ShortOfMemory,
    /// A busy job that cannot be frozen goes first.
    Unfreezable,
    /// An interactive job goes first.
    Interactive,
    /// Jobs share a slot, and their waiting ranks are parked.
    Sharing,
    /// Time slices, to measure each job's speed alone.
    Measuring,
    /// Time slices, since sharing was tried and was no faster.
    NoGain,
    /// Time slices, since a job calls MPI too often to be parked, or its calls are not counted.
    TightlyCoupled,
    /// Time slices, since a job must be warned before it is stopped.
    NeedsNotice,
    /// Time slices, since no job leaves much of the cores' time unused.
    LittleWaiting,
    /// No turns, since at most one job is awake.
    Sleeping,
    /// No turns, since at most one job can be frozen.
    #[default]
    Uncontended,
}

impl AdaptiveMode {
    /// Every mode.
    pub const ALL: [Self; 11] = [
        Self::ShortOfMemory,
        Self::Unfreezable,
        Self::Interactive,
        Self::Sharing,
        Self::Measuring,
        Self::NoGain,
        Self::TightlyCoupled,
        Self::NeedsNotice,
        Self::LittleWaiting,
        Self::Sleeping,
        Self::Uncontended,
    ];

    /// The name used in reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ShortOfMemory => "short_of_memory",
            Self::Unfreezable => "unfreezable",
            Self::Interactive => "interactive",
            Self::Sharing => "sharing",
            Self::Measuring => "measuring",
            Self::NoGain => "no_gain",
            Self::TightlyCoupled => "tightly_coupled",
            Self::NeedsNotice => "needs_notice",
            Self::LittleWaiting => "little_waiting",
            Self::Sleeping => "sleeping",
            Self::Uncontended => "uncontended",
        }
    }
}

/// The policy's choices so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdaptiveStats {
    /// The time spent in each mode that was used.
    pub modes: BTreeMap<AdaptiveMode, Duration>,
    /// How many times a group of jobs began to share a slot.
    pub trials: u32,
    /// How many of those trials were abandoned.
    pub failed_trials: u32,
    /// An estimate of the seconds that sharing saved over running in turn, less what failed trials
    /// lost.
    pub gained_s: f64,
    /// The time in which jobs ran side by side at speeds that were not measured.
    pub unmeasured: Duration,
}

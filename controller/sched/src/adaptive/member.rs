//! What the adaptive policy knows of one job.

use std::time::Duration;

use lockstep_model::{Description, JobUsage, StopWith, Time};

use super::stats::AdaptiveMode;
use super::window::{Speed, UsageInterval, UsageWindow};

/// The running time over which a job's speed alone is measured. A job whose calls are estimated
/// needs longer.
const MEASURE_S: f64 = 0.08;
const MEASURE_ESTIMATED_S: f64 = 0.4;

/// The running time over which CPU use is averaged to decide whether a job is asleep.
const WATCH_S: f64 = 0.08;
const WATCH_INTERACTIVE_S: f64 = 0.02;

/// A job counts as asleep below the first number of busy cores, and as awake again above the
/// second.
const ASLEEP_BELOW: f64 = 0.1;
const AWAKE_ABOVE: f64 = 0.2;

/// The back-off after a failed trial starts at the first value and doubles up to the second.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const MAX_BACK_OFF: Duration = Duration::from_secs(32);

/// The back-off is also at least this many times the time that the trial lost.
const LOSS_FACTOR: f64 = 50.0;

/// A change in slack this large means new behaviour, for which earlier failed trials do not count.
const NEW_SLACK: f64 = 0.2;

/// Keeps a job out of the sharing group after a failed trial.
#[derive(Clone, Copy, Debug, Default)]
struct BackOff {
    until: Time,
    /// The earliest retry even if the job's behaviour changes: `LOSS_FACTOR` times the trial's
    /// loss.
    at_least_until: Time,
    slack: f64,
    failures: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct AdaptiveJob {
    pub description: Description,
    pub schedulable: bool,
    pub asleep: bool,
    pub takes_turns: bool,
    /// The job's activity while in a slot of its own.
    pub alone: UsageWindow,
    /// The job's activity while in the sharing group.
    pub shared: UsageWindow,
    /// When the job last moved between those two. An interval that began earlier mixes both, and is
    /// ignored.
    placed_at: Time,
    last: Option<(Time, JobUsage)>,
    watched: UsageInterval,
    back_off: BackOff,
}

impl AdaptiveJob {
    /// Records the job's latest totals. Returns the activity since the previous ones, unless the
    /// job changed slots in between.
    pub fn record(&mut self, at: Time, usage: JobUsage) -> Option<UsageInterval> {
        self.asleep &= !usage.in_transit;
        let (then, old) = self.last.replace((at, usage))?;
        let Some(interval) = UsageInterval::between(&old, &usage) else {
            (self.alone, self.watched) = Default::default();
            return None;
        };
        self.watched = self.watched.then(interval);
        let enough = if self.is_interactive() { WATCH_INTERACTIVE_S } else { WATCH_S };
        if self.watched.running_s >= enough {
            let limit = if self.asleep { AWAKE_ABOVE } else { ASLEEP_BELOW };
            self.asleep = std::mem::take(&mut self.watched).demand() < limit && !usage.in_transit;
        }
        (then >= self.placed_at).then_some(interval)
    }

    pub fn add_alone(&mut self, interval: UsageInterval) {
        let was_hot = self.alone.sum().is_hot();
        self.alone.add(interval);
        // The job has just stopped being hot. Start afresh, or the calls of the hot period would
        // outweigh all later ones.
        if was_hot && interval.exact && !self.alone.sum().is_hot() {
            self.alone = UsageWindow::default();
        }
    }

    /// A job that takes no turns may run beside any other, so its measurements from that time are
    /// discarded.
    pub fn set_taking_turns(&mut self, now: Time, takes_turns: bool) {
        if !(std::mem::replace(&mut self.takes_turns, takes_turns) && takes_turns) {
            self.place(now);
            self.alone = UsageWindow::default();
        }
    }

    /// Records that the job has entered or left a slot.
    pub fn place(&mut self, now: Time) {
        (self.placed_at, self.shared) = (now, UsageWindow::default());
    }

    pub fn is_interactive(&self) -> bool {
        self.description.is_interactive()
    }

    /// Whether the job takes ordinary turns: it can be frozen, is awake and is not interactive.
    pub fn competes(&self) -> bool {
        self.schedulable && !self.asleep && !self.is_interactive()
    }

    pub fn is_measured(&self) -> bool {
        self.alone.sum().running_s >= MEASURE_S
    }

    pub fn slack(&self, cores: u32) -> f64 {
        self.alone.sum().slack(cores)
    }

    pub fn speed(&self) -> Speed {
        self.shared.sum().speed(&self.alone.sum())
    }

    /// Why the job cannot share now, or `None` if it can.
    pub fn obstacle(&self, now: Time, cores: u32) -> Option<AdaptiveMode> {
        let alone = self.alone.sum();
        let has_changed = (self.slack(cores) - self.back_off.slack).abs() > NEW_SLACK;
        let excluded_until =
            if has_changed { self.back_off.at_least_until } else { self.back_off.until };
        if self.description.stop() != StopWith::Freeze {
            // A park cannot be announced to the job in advance.
            Some(AdaptiveMode::NeedsNotice)
        } else if !self.is_measured() {
            Some(AdaptiveMode::Measuring)
        } else if alone.is_hot() {
            Some(AdaptiveMode::TightlyCoupled)
        } else if now < excluded_until {
            Some(AdaptiveMode::NoGain)
        } else if !alone.exact && alone.running_s < MEASURE_ESTIMATED_S {
            Some(AdaptiveMode::Measuring)
        } else {
            None
        }
    }

    /// Keeps the job from sharing for a while, after a trial that lost `loss_s` seconds.
    pub fn back_off(&mut self, now: Time, cores: u32, loss_s: f64) {
        let wait = (FIRST_BACK_OFF * (1 << self.back_off.failures.min(16))).min(MAX_BACK_OFF);
        let payback = Duration::try_from_secs_f64(loss_s * LOSS_FACTOR).unwrap_or_default();
        self.back_off = BackOff {
            until: now + wait.max(payback),
            at_least_until: now + payback,
            slack: self.slack(cores),
            failures: self.back_off.failures.saturating_add(1),
        };
    }

    /// Cuts the back-off to the minimum that the last trial's loss requires.
    pub fn shorten_back_off(&mut self) {
        self.back_off.until = self.back_off.at_least_until;
    }

    /// Forgets earlier failures, once sharing has worked for long enough.
    pub fn forget_failures(&mut self) {
        self.back_off = BackOff::default();
    }
}

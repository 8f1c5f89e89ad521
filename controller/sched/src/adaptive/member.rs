//! What the adaptive policy knows of one job.

use std::time::Duration;

use lockstep_model::{Description, JobUsage, StopWith, Time};

use super::account::Mode;
use super::window::{Speed, Stretch, Window};

/// The running time over which a job's speed alone is measured. Estimates need longer.
const MEASURE_S: f64 = 0.08;
const MEASURE_ESTIMATED_S: f64 = 0.4;

/// The running time over which a job is found asleep or awake.
const WATCH_S: f64 = 0.08;
const WATCH_INTERACTIVE_S: f64 = 0.02;

/// A job falls asleep below the first number of busy cores, and wakes above the second.
const ASLEEP_BELOW: f64 = 0.1;
const AWAKE_ABOVE: f64 = 0.2;

/// The wait after a failed trial doubles from the first to the second.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(32);

/// It is also at least this many times what the trial lost.
const LOSS_FACTOR: f64 = 50.0;

/// A change in slack this large is new behaviour, on which earlier trials have no bearing.
const NEW_SLACK: f64 = 0.2;

/// A job that is kept out of the sharing group after a failed trial.
#[derive(Clone, Copy, Debug, Default)]
struct Bar {
    until: Time,
    /// When the trial's loss is paid off.
    at_least_until: Time,
    slack: f64,
    failures: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Member {
    pub description: Description,
    pub schedulable: bool,
    pub asleep: bool,
    pub takes_turns: bool,
    /// In a slot of its own.
    pub alone: Window,
    /// In the sharing group.
    pub shared: Window,
    /// When it last changed between the two. A stretch that began earlier is a mixture.
    placed_at: Time,
    last: Option<(Time, JobUsage)>,
    watched: Stretch,
    bar: Bar,
}

impl Member {
    /// Takes in its totals. Returns the new stretch, if that was all spent in its present place.
    pub fn record(&mut self, at: Time, activity: JobUsage) -> Option<Stretch> {
        self.asleep &= !activity.in_transit;
        let (then, old) = self.last.replace((at, activity))?;
        let Some(stretch) = Stretch::between(&old, &activity) else {
            (self.alone, self.watched) = Default::default();
            return None;
        };
        self.watched = self.watched.then(stretch);
        let enough = if self.is_interactive() { WATCH_INTERACTIVE_S } else { WATCH_S };
        if self.watched.running_s >= enough {
            let limit = if self.asleep { AWAKE_ABOVE } else { ASLEEP_BELOW };
            self.asleep =
                std::mem::take(&mut self.watched).demand() < limit && !activity.in_transit;
        }
        (then >= self.placed_at).then_some(stretch)
    }

    pub fn add_alone(&mut self, stretch: Stretch) {
        let was_hot = self.alone.sum().is_hot();
        self.alone.add(stretch);
        // A few hot moments would outweigh all the calls since.
        if was_hot && stretch.exact && !self.alone.sum().is_hot() {
            self.alone = Window::default();
        }
    }

    /// Without turns it may run beside anything, so what is measured then does not count.
    pub fn set_taking_turns(&mut self, now: Time, takes_turns: bool) {
        if !(std::mem::replace(&mut self.takes_turns, takes_turns) && takes_turns) {
            self.place(now);
            self.alone = Window::default();
        }
    }

    /// It enters or leaves a slot.
    pub fn place(&mut self, now: Time) {
        (self.placed_at, self.shared) = (now, Window::default());
    }

    pub fn is_interactive(&self) -> bool {
        self.description.is_interactive()
    }

    /// Whether it takes ordinary turns.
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

    /// Why it cannot share now, if it cannot.
    pub fn obstacle(&self, now: Time, cores: u32) -> Option<Mode> {
        let alone = self.alone.sum();
        let has_changed = (self.slack(cores) - self.bar.slack).abs() > NEW_SLACK;
        let barred_until = if has_changed { self.bar.at_least_until } else { self.bar.until };
        if self.description.stop() != StopWith::Freeze {
            // A park comes without notice.
            Some(Mode::NeedsNotice)
        } else if !self.is_measured() {
            Some(Mode::Measuring)
        } else if alone.is_hot() {
            Some(Mode::TightlyCoupled)
        } else if now < barred_until {
            Some(Mode::NoGain)
        } else if !alone.exact && alone.running_s < MEASURE_ESTIMATED_S {
            Some(Mode::Measuring)
        } else {
            None
        }
    }

    /// Keeps it from sharing for a while, after a trial that lost `loss_s`.
    pub fn back_off(&mut self, now: Time, cores: u32, loss_s: f64) {
        let wait = (FIRST_BACK_OFF * (1 << self.bar.failures.min(16))).min(LONGEST_BACK_OFF);
        let payback = Duration::try_from_secs_f64(loss_s * LOSS_FACTOR).unwrap_or_default();
        self.bar = Bar {
            until: now + wait.max(payback),
            at_least_until: now + payback,
            slack: self.slack(cores),
            failures: self.bar.failures.saturating_add(1),
        };
    }

    /// It may try again as soon as the last trial's loss is paid off.
    pub fn shorten_back_off(&mut self) {
        self.bar.until = self.bar.at_least_until;
    }

    /// Sharing has worked for long enough to forget earlier failures.
    pub fn forgive(&mut self) {
        self.bar = Bar::default();
    }
}

//! What the adaptive policy knows of one job.

use std::time::Duration;

use lockstep_model::{Description, JobUsage, StopWith, Time};

use super::stats::AdaptiveMode;
use super::window::{Speed, UsageInterval, UsageWindow};

/// The running time over which a job's speed alone is measured. A job whose calls are estimated
/// needs longer, and one that has made enough steps less.
const MEASURE_S: f64 = 0.08;
const MEASURE_ESTIMATED_S: f64 = 0.4;
const ENOUGH_STEPS: f64 = 8.0;

/// In this much running time, new ranks may be held up by their own start and by that of their probes.
const START_S: f64 = 0.25;

/// Ranks that have lost probes get them back only after this much running time. That costs about a
/// tenth of a second, which a job that is soon over cannot make up.
const COUNTING_AGE_S: f64 = 0.4;

/// The running time over which CPU use is averaged to decide whether a job is asleep.
const WATCH_S: f64 = 0.08;
const WATCH_INTERACTIVE_S: f64 = 0.02;

/// A job counts as asleep below the first number of busy cores, and as awake again above the
/// second.
const ASLEEP_BELOW: f64 = 0.1;
const AWAKE_ABOVE: f64 = 0.2;
/// From this many busy cores, a job that runs beside another slows both.
const BUSY_FROM: f64 = 0.5;

/// The back-off after a failed trial starts at the first value and doubles up to the second.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const MAX_BACK_OFF: Duration = Duration::from_secs(32);

/// The back-off is also at least this many times the time that the trial lost.
const LOSS_FACTOR: f64 = 50.0;

/// A change in slack this large means new behaviour, for which earlier failed trials do not count.
const NEW_SLACK: f64 = 0.2;

/// A job whose call rate alone has fallen to this fraction is excused its failed trial, this often.
const SLOWER: f64 = 0.88;
const MAX_EXCUSES: u32 = 2;

/// Keeps a job out of the sharing group after a failed trial.
#[derive(Clone, Copy, Debug, Default)]
struct BackOff {
    until: Time,
    /// The earliest retry even if the job's behaviour changes: `LOSS_FACTOR` times the trial's
    /// loss.
    at_least_until: Time,
    slack: f64,
    /// The call rate alone that the trial was judged by.
    call_rate: f64,
    failures: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct AdaptiveJob {
    pub description: Description,
    pub schedulable: bool,
    pub asleep: bool,
    /// Whether the job used half a core or more in the latest interval.
    pub is_busy: bool,
    pub takes_turns: bool,
    /// The job's activity while in a slot of its own.
    pub alone: UsageWindow,
    /// The job's activity while in the sharing group.
    pub shared: UsageWindow,
    /// When the job last moved between those two. An interval that began earlier mixes both, and is
    /// ignored.
    placed_at: Time,
    last: Option<(Time, JobUsage)>,
    /// How long its present ranks have run.
    age_s: f64,
    watched: UsageInterval,
    back_off: BackOff,
    /// Whether the job's probes have the budget of parking. The usual one sheds the probes of most
    /// real programs, whose calls then say nothing of their speed.
    pub is_counted: bool,
    /// When a job that seems hot may next be counted to make sure, and how often it has been.
    recount: (Time, u32),
}

impl AdaptiveJob {
    /// Records the job's latest totals. Returns the activity since the previous ones, unless the
    /// job changed slots in between.
    pub fn record(&mut self, at: Time, usage: JobUsage) -> Option<UsageInterval> {
        self.asleep &= !usage.in_transit;
        let (then, old) = self.last.replace((at, usage))?;
        let Some(interval) = UsageInterval::between(&old, &usage) else {
            (self.alone, self.watched, self.is_busy, self.age_s) = Default::default();
            return None;
        };
        if interval.running_s >= WATCH_INTERACTIVE_S {
            self.is_busy = interval.demand() >= BUSY_FROM;
        }
        (self.watched, self.age_s) = (self.watched.then(interval), self.age_s + interval.running_s);
        let enough = if self.is_interactive() { WATCH_INTERACTIVE_S } else { WATCH_S };
        if self.watched.running_s >= enough {
            let limit = if self.asleep { AWAKE_ABOVE } else { ASLEEP_BELOW };
            self.asleep = std::mem::take(&mut self.watched).demand() < limit && !usage.in_transit;
        }
        (then >= self.placed_at).then_some(interval)
    }

    pub fn add_alone(&mut self, interval: UsageInterval, cores: u32) {
        // A speed alone that is too low would make sharing look better than it is.
        if self.age_s < START_S && interval.was_held_up(cores) {
            return;
        }
        let before = self.alone.sum();
        self.alone.add(interval);
        // Start afresh if the job has just stopped being hot, or the calls of the hot period would
        // outweigh all later ones. Likewise if it has just lost probes, which were slowing it.
        let has_cooled = before.is_hot() && interval.exact && !self.alone.sum().is_hot();
        if has_cooled || before.exact && !interval.exact {
            self.alone = UsageWindow::default();
        }
    }

    /// A job that takes no turns may run beside any other, so its measurements from that time are
    /// discarded.
    pub fn set_taking_turns(&mut self, now: Time, takes_turns: bool) {
        if !(std::mem::replace(&mut self.takes_turns, takes_turns) && takes_turns) {
            self.place(now);
            (self.alone, self.is_counted) = Default::default();
            self.recount = (now + FIRST_BACK_OFF, 0);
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

    /// Whether the job has work and cannot be frozen, though it has not asked for that. It is starting
    /// or ending its ranks, or they are not observed.
    pub fn is_loose(&self) -> bool {
        !self.schedulable
            && self.is_busy
            && !self.is_interactive()
            && self.description.stop() != StopWith::Never
    }

    pub fn is_measured(&self) -> bool {
        let alone = self.alone.sum();
        alone.running_s >= MEASURE_S
            || alone.running_s >= MEASURE_S * 0.6 && alone.steps() >= ENOUGH_STEPS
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
        } else if alone.is_hot()
            && (self.is_counted || alone.calls_too_often() || now < self.recount.0)
            || !self.is_counted && !alone.exact && self.age_s < COUNTING_AGE_S
        {
            Some(AdaptiveMode::TightlyCoupled)
        } else if now < excluded_until {
            Some(AdaptiveMode::NoGain)
        } else if self.is_counted
            && !alone.exact
            && !alone.has_call_rate()
            && alone.running_s < MEASURE_ESTIMATED_S
        {
            Some(AdaptiveMode::Measuring)
        } else {
            None
        }
    }

    /// Has the job's calls counted from now on. Returns whether its speed alone must be measured again.
    pub fn begin_counting(&mut self, now: Time) -> bool {
        let is_stale = !std::mem::replace(&mut self.is_counted, true) && !self.alone.sum().exact;
        if is_stale {
            self.place(now);
            self.alone = UsageWindow::default();
            self.recount = (now + doubled(self.recount.1 + 1), self.recount.1 + 1);
        }
        is_stale
    }

    /// Keeps the job from sharing for a while, after a trial that lost `loss_s` seconds.
    pub fn back_off(&mut self, now: Time, cores: u32, loss_s: f64) {
        let wait = doubled(self.back_off.failures);
        let payback = Duration::try_from_secs_f64(loss_s * LOSS_FACTOR).unwrap_or_default();
        self.back_off = BackOff {
            until: now + wait.max(payback),
            at_least_until: now + payback,
            slack: self.slack(cores),
            call_rate: std::mem::take(&mut self.alone).sum().call_rate(),
            failures: self.back_off.failures.saturating_add(1),
        };
    }

    /// Whether the job's last trial was judged by a speed that it does not reach alone either, as when
    /// that was measured while a program set itself up. An erratic job gets only a few such excuses.
    pub fn was_misjudged(&self) -> bool {
        let BackOff { call_rate, failures, .. } = self.back_off;
        failures <= MAX_EXCUSES
            && self.is_counted
            && self.is_measured()
            && self.alone.sum().call_rate() < call_rate * SLOWER
    }

    pub fn end_back_off(&mut self) {
        self.back_off = BackOff { failures: self.back_off.failures, ..BackOff::default() };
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

fn doubled(times: u32) -> Duration {
    (FIRST_BACK_OFF * (1 << times.min(16))).min(MAX_BACK_OFF)
}

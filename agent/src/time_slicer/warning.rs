//! Delays a job's freeze until it has been sent the warning signal that it asked for. Pure.

use std::time::Duration;

use lockstep_model::{Plans, Time};

/// The time from the warning to the freeze.
const WARNING_GRACE: Duration = Duration::from_millis(25);

/// The grace period under these plans. It is at most half of the shortest slot, or the job would
/// never be frozen.
pub(super) fn grace(all: &Plans) -> Duration {
    all.plans
        .iter()
        .flat_map(|plan| &plan.slots)
        .map(|slot| slot.length / 2)
        .fold(WARNING_GRACE, Duration::min)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum StopWarning {
    #[default]
    NotDue,
    /// The supervisor has been asked to send the signal.
    Asked,
    /// The signal was sent, and the grace period ends at this time.
    Given(Time),
    /// The grace period is over and the job's turn has ended, so it may be frozen.
    Served,
}

impl StopWarning {
    /// Advances the state, given whether the job `must_wait` now or will `soon`. Returns `true` if
    /// a warning must be sent.
    pub(super) fn update(&mut self, now: Time, must_wait: bool, soon: bool) -> bool {
        let (next, ask) = match *self {
            _ if !must_wait && !soon => (Self::NotDue, false),
            Self::NotDue => (Self::Asked, true),
            Self::Served if !must_wait => (Self::Asked, true),
            Self::Given(end) if must_wait && now >= end => (Self::Served, false),
            same => (same, false),
        };
        *self = next;
        ask
    }

    pub(super) fn was_given(&mut self, grace_ends: Time) {
        if *self == Self::Asked {
            *self = Self::Given(grace_ends);
        }
    }

    pub(super) fn deadline(self, now: Time) -> Option<Time> {
        match self {
            Self::Given(end) if end > now => Some(end),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_freeze_follows_one_warning_and_its_grace() {
        let at = |ms| Time(Duration::from_millis(ms));
        let mut warning = StopWarning::default();
        assert!(warning.update(at(75), false, true));
        assert!(!warning.update(at(100), true, true));
        assert_eq!(warning, StopWarning::Asked);
        warning.was_given(at(130));
        assert!(!warning.update(at(129), true, true));
        assert_eq!(warning.deadline(at(129)), Some(at(130)));
        assert!(!warning.update(at(130), true, true));
        assert_eq!(warning, StopWarning::Served);
        assert!(!warning.update(at(200), false, false));
        assert!(warning.update(at(275), false, true));
    }
}

//! Holds a freeze back until the job has been told of it. Pure.

use std::time::Duration;

use lockstep_model::{Plans, Time};

/// The time from telling a job to freezing it.
const GRACE: Duration = Duration::from_millis(25);

/// The grace under these plans. It is shorter with short slots, or the job would never stop.
pub(super) fn grace(all: &Plans) -> Duration {
    all.plans
        .iter()
        .flat_map(|plan| &plan.slots)
        .map(|slot| slot.length / 2)
        .fold(GRACE, Duration::min)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Warning {
    #[default]
    NotDue,
    /// The supervisor has been asked to give it.
    Asked,
    /// It was given, and the grace ends then.
    Given(Time),
    /// The grace is over, and the job has had to wait.
    Served,
}

impl Warning {
    /// Follows whether the job `must_wait` now, or will `soon`. `true` if it must be told.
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
        let mut warning = Warning::default();
        assert!(warning.update(at(75), false, true));
        assert!(!warning.update(at(100), true, true));
        assert_eq!(warning, Warning::Asked);
        warning.was_given(at(130));
        assert!(!warning.update(at(129), true, true));
        assert_eq!(warning.deadline(at(129)), Some(at(130)));
        assert!(!warning.update(at(130), true, true));
        assert_eq!(warning, Warning::Served);
        assert!(!warning.update(at(200), false, false));
        assert!(warning.update(at(275), false, true));
    }
}

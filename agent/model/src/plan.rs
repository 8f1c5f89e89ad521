//! Plans: which jobs run in which time slots.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{JobId, Time};

/// All that an agent is to freeze.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plans {
    /// One for each set of jobs that share cores. No job is in two.
    pub plans: Vec<Plan>,
    /// Jobs that stay frozen, with no lease.
    pub suspended: BTreeSet<JobId>,
    /// The jobs in them that run on other nodes too.
    pub spread: BTreeSet<JobId>,
    /// How often the controller wants a [`UsageSample`](crate::UsageSample), if at all.
    pub usage_interval: Option<Duration>,
}

/// Who runs when. A job that the plan names is frozen outside its slots; any other is left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// When the first slot began.
    pub epoch: Time,
    /// They follow each other and repeat.
    pub slots: Vec<Slot>,
    /// The end of the lease. From then on nothing is frozen.
    pub expires: Time,
}

/// A stretch of time for some jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The jobs that run.
    pub jobs: BTreeSet<JobId>,
    /// For how long.
    pub length: Duration,
    /// Whether a rank that waits in MPI is frozen until it is needed.
    pub parking: bool,
}

/// One occurrence of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The position in [`Plan::slots`].
    pub slot: usize,
    /// When it began.
    pub began: Time,
    /// When the next begins.
    pub ends: Time,
}

impl Plan {
    /// The turn at `now`, whatever the lease. `None` before the epoch, or if no slot has a length.
    pub fn turn_at(&self, now: Time) -> Option<Turn> {
        let round: u128 = self.slots.iter().map(|slot| slot.length.as_nanos()).sum();
        let into_round = now.0.checked_sub(self.epoch.0)?.as_nanos().checked_rem(round)?;
        let mut began = Time(now.0 - Duration::from_nanos_u128(into_round));
        self.slots.iter().enumerate().find_map(|(slot, Slot { length, .. })| {
            let turn = Turn { slot, began, ends: began + *length };
            began = turn.ends;
            (now < turn.ends).then_some(turn)
        })
    }

    /// The same turns on another clock, on which it is `there` when it is `here` on this one.
    pub fn translated(mut self, here: Time, there: Time) -> Self {
        // The other clock may have begun after the epoch, so the plan is made to start afresh.
        if let Some(turn) = self.turn_at(here) {
            self.slots.rotate_left(turn.slot);
            self.epoch = turn.began;
        }
        let translate = |time: Time| Time((there + time.0).since(here));
        Self { epoch: translate(self.epoch), expires: translate(self.expires), slots: self.slots }
    }

    /// Whether the job has a slot.
    pub fn names(&self, job: JobId) -> bool {
        self.slots.iter().any(|slot| slot.jobs.contains(&job))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> Time {
        Time(Duration::from_millis(ms))
    }

    fn plan(lengths: &[u64]) -> Plan {
        let slot =
            |&ms| Slot { jobs: BTreeSet::new(), length: Duration::from_millis(ms), parking: false };
        Plan { epoch: at(1000), slots: lengths.iter().map(slot).collect(), expires: at(2000) }
    }

    #[test]
    fn slots_repeat_from_the_epoch() {
        let plan = plan(&[10, 0, 30]);
        let turn = |slot, began, ends| Some(Turn { slot, began: at(began), ends: at(ends) });
        assert_eq!(plan.turn_at(at(999)), None);
        assert_eq!(plan.turn_at(at(1000)), turn(0, 1000, 1010));
        assert_eq!(plan.turn_at(at(1010)), turn(2, 1010, 1040));
        assert_eq!(plan.turn_at(at(1089)), turn(0, 1080, 1090));
    }

    #[test]
    fn a_translated_plan_has_the_same_turns_on_a_younger_clock() {
        let moved = plan(&[10, 30]).translated(at(1515), at(115));
        let turn = moved.turn_at(at(115)).unwrap();
        assert_eq!((turn.began, turn.ends, moved.expires), (at(90), at(120), at(600)));
        assert_eq!(moved.turn_at(at(120)).unwrap().ends, at(130));
    }

    #[test]
    fn a_plan_with_no_time_in_it_has_no_turns() {
        assert_eq!(plan(&[]).turn_at(at(1500)), None);
        assert_eq!(plan(&[0, 0]).turn_at(at(1500)), None);
    }
}

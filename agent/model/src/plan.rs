//! Plans: which jobs run in which time slots.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::JobId;
use crate::time::Time;

/// Everything that tells an agent which jobs to freeze.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plans {
    /// One plan for each set of jobs that share cores. No job is in two plans.
    pub plans: Vec<Plan>,
    /// Jobs that a user has suspended. They stay frozen without a lease.
    pub suspended: BTreeSet<JobId>,
    /// The jobs that also have ranks on other nodes.
    pub spread: BTreeSet<JobId>,
    /// How often the controller wants a [`UsageSample`](crate::UsageSample), if at all.
    pub usage_interval: Option<Duration>,
}

/// A repeating sequence of time slots. A job that the plan names is frozen outside its slots, and
/// any other job is left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// When the first slot began.
    pub epoch: Time,
    /// The slots, which follow one another and then repeat.
    pub slots: Vec<Slot>,
    /// The end of the lease. From then on nothing is frozen.
    pub expires: Time,
}

/// A time slot in which some jobs run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The jobs that run.
    pub jobs: BTreeSet<JobId>,
    /// The slot's length.
    pub length: Duration,
    /// Whether a rank that waits in MPI is frozen until it is needed.
    pub parking: bool,
    /// Whether the jobs' calls are counted as they would be with parking, to measure their speed alone.
    #[serde(default)]
    pub counting: bool,
}

/// One occurrence of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The position in [`Plan::slots`].
    pub slot: usize,
    /// When this turn began.
    pub began: Time,
    /// When the next turn begins.
    pub ends: Time,
}

impl Plan {
    /// The turn at `now`, ignoring the lease. `None` before the epoch, or if all slots are empty.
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

    /// Converts the plan to another clock, which reads `there` when this one reads `here`.
    pub fn translated(mut self, here: Time, there: Time) -> Self {
        // The other machine may have booted after the epoch, so move the epoch to the current turn.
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
        let slot = |&ms| Slot {
            jobs: BTreeSet::new(),
            length: Duration::from_millis(ms),
            ..Slot::default()
        };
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

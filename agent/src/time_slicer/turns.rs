//! Works out from the plans whose turn it is, and so which jobs wait. Pure.

use lockstep_model::{JobId, Plan, Plans, Slot, Time};

/// When a job's waiting ranks are parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ParkingTurn {
    Never,
    /// Not yet, but its calls are counted as if they were.
    Counting,
    /// In another slot of its plan.
    Later,
    Now,
}

/// The current turn of each of a node's plans.
pub(super) struct CurrentTurns<'a>(&'a Plans, Vec<CurrentTurn<'a>>);

impl<'a> CurrentTurns<'a> {
    /// The turns at `now`. `has_claim` tells whether other jobs must wait during a job's slot. That
    /// always holds for a job that runs only on other nodes, so that the jobs that take turns with
    /// it stop on all of their nodes together.
    pub(super) fn of(all: &'a Plans, now: Time, has_claim: impl Fn(JobId) -> bool) -> Self {
        let has_claim = |job| job == JobId::ELSEWHERE || has_claim(job);
        Self(all, all.plans.iter().map(|plan| CurrentTurn::of(plan, now, has_claim)).collect())
    }

    /// When the first of these turns ends.
    pub(super) fn until(&self) -> Option<Time> {
        self.1.iter().filter_map(|turns| turns.until).min()
    }

    pub(super) fn parks(&self, job: JobId) -> ParkingTurn {
        let turn = self.1.iter().map(|turns| turns.parks(job)).max();
        turn.filter(|_| !self.0.suspended.contains(&job)).unwrap_or(ParkingTurn::Never)
    }

    pub(super) fn must_wait(&self, job: JobId) -> bool {
        self.0.suspended.contains(&job) || self.1.iter().any(|turns| turns.must_wait(job))
    }
}

/// The current turn of one plan.
struct CurrentTurn<'a> {
    plan: &'a Plan,
    /// The slot whose jobs run while the plan's other jobs wait, if any.
    slot: Option<&'a Slot>,
    /// When this turn ends.
    until: Option<Time>,
}

impl<'a> CurrentTurn<'a> {
    /// The plan's turn at `now`. If `has_claim` holds for no job of the slot, no job waits. So a
    /// job that ends hands over its cores before the controller has heard of its end.
    fn of(plan: &'a Plan, now: Time, has_claim: impl Fn(JobId) -> bool) -> Self {
        if now >= plan.expires {
            return Self { plan, slot: None, until: None };
        }
        let Some(turn) = plan.turn_at(now) else {
            return Self { plan, slot: None, until: (now < plan.epoch).then_some(plan.epoch) };
        };
        let slot = plan.slots.get(turn.slot).filter(|s| s.jobs.iter().copied().any(&has_claim));
        Self { plan, slot, until: Some(turn.ends.min(plan.expires)) }
    }

    fn parks(&self, job: JobId) -> ParkingTurn {
        let parks = |slot: &Slot| slot.parking && slot.jobs.contains(&job);
        match self.slot {
            Some(slot) if parks(slot) => ParkingTurn::Now,
            Some(_) if self.plan.slots.iter().any(parks) => ParkingTurn::Later,
            Some(_) if self.plan.slots.iter().any(|it| it.counting && it.jobs.contains(&job)) => {
                ParkingTurn::Counting
            }
            _ => ParkingTurn::Never,
        }
    }

    fn must_wait(&self, job: JobId) -> bool {
        self.slot.is_some_and(|slot| !slot.jobs.contains(&job)) && self.plan.names(job)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(ms: u64) -> Time {
        Time(Duration::from_millis(ms))
    }

    /// Jobs 1 and 2 take turns; job 3 is not named.
    fn turns(now: u64, schedulable: &[u64]) -> (Vec<u64>, Option<Time>) {
        let slot = |job| Slot {
            jobs: [JobId(job)].into(),
            length: Duration::from_millis(100),
            ..Slot::default()
        };
        let plan = Plan { epoch: at(1000), slots: vec![slot(1), slot(2)], expires: at(1250) };
        let turns = CurrentTurn::of(&plan, at(now), |job| schedulable.contains(&job.0));
        ((1..=3).filter(|&job| turns.must_wait(JobId(job))).collect(), turns.until)
    }

    #[test]
    fn named_jobs_wait_outside_their_slots() {
        assert_eq!(turns(900, &[1, 2, 3]), (vec![], Some(at(1000))));
        assert_eq!(turns(1000, &[1, 2, 3]), (vec![2], Some(at(1100))));
        assert_eq!(turns(1150, &[1, 2, 3]), (vec![1], Some(at(1200))));
    }

    #[test]
    fn the_end_of_the_lease_cuts_a_slice_short_and_frees_all() {
        assert_eq!(turns(1210, &[1, 2]), (vec![2], Some(at(1250))));
        assert_eq!(turns(1250, &[1, 2]), (vec![], None));
    }

    #[test]
    fn a_job_waits_for_one_elsewhere_and_a_suspension_has_no_lease() {
        let slot = |job| Slot {
            jobs: [job].into(),
            length: Duration::from_millis(100),
            ..Slot::default()
        };
        let plan = Plan {
            epoch: at(0),
            slots: vec![slot(JobId::ELSEWHERE), slot(JobId(1))],
            expires: at(500),
        };
        let plans = Plans { plans: vec![plan], suspended: [JobId(2)].into(), ..Plans::default() };
        let waits = |ms| {
            [1, 2]
                .map(|job| CurrentTurns::of(&plans, at(ms), |job| job.0 == 1).must_wait(JobId(job)))
        };
        assert_eq!([50, 150, 650].map(waits), [[true, true], [false, true], [false, true]]);
    }

    #[test]
    fn nobody_waits_for_a_job_that_has_ended() {
        assert_eq!(turns(1050, &[2]), (vec![], Some(at(1100))));
    }
}

//! Drives the local queue and the slice planner on a virtual clock, with an agent that obeys each plan.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lockstep_model::{JobId, Plan, Time};
use lockstep_sched::{LEASE, LocalQueue, MAX_FREEZE, Policy, QueueAction, QueueEvent, SliceError};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

struct World {
    queue: LocalQueue,
    now: Time,
    plan: Plan,
    launched: Vec<JobId>,
    alive: BTreeSet<JobId>,
    schedulable: BTreeSet<JobId>,
}

impl World {
    fn new(policy: Policy, slice: u64, jobs: u64) -> Self {
        let queue = LocalQueue::new(policy, ms(slice), (1..=jobs).map(JobId)).unwrap();
        let (now, plan, launched, alive, schedulable) = Default::default();
        let mut world = Self { queue, now, plan, launched, alive, schedulable };
        world.poll();
        world
    }

    /// Every job can be frozen from the start.
    fn gang(slice: u64, jobs: u64) -> Self {
        let mut world = Self::new(Policy::Gang, slice, jobs);
        for job in 1..=jobs {
            world.tell(QueueEvent::Schedulable(JobId(job), true));
        }
        world
    }

    fn poll(&mut self) {
        while let Some(action) = self.queue.poll(self.now) {
            match action {
                QueueAction::Launch(job) => {
                    self.launched.push(job);
                    self.alive.insert(job);
                }
                QueueAction::Plan(plan) => self.plan = plan,
            }
        }
        assert!(self.queue.deadline().is_none_or(|deadline| deadline > self.now));
    }

    fn tell(&mut self, event: QueueEvent) {
        match event {
            QueueEvent::Schedulable(job, true) if self.alive.contains(&job) => {
                self.schedulable.insert(job);
            }
            QueueEvent::Schedulable(job, _) => {
                self.schedulable.remove(&job);
            }
            QueueEvent::Ended(job) => {
                self.alive.remove(&job);
                self.schedulable.remove(&job);
            }
            QueueEvent::Described(..) | QueueEvent::Drain => {}
        }
        self.queue.handle(self.now, event);
        self.poll();
    }

    fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(deadline) = self.queue.deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.poll();
        }
        self.now = end;
    }

    fn frozen(&self) -> Vec<u64> {
        let turn = self.plan.turn_at(self.now).filter(|_| self.now < self.plan.expires);
        let Some(turn) = turn else { return Vec::new() };
        let waits =
            |job: &&JobId| self.plan.names(**job) && !self.plan.slots[turn.slot].jobs.contains(job);
        self.launched.iter().filter(waits).map(|job| job.0).collect()
    }
}

#[test]
fn a_job_that_ends_hands_over_at_once_and_a_lone_job_runs_freely() {
    let mut world = World::gang(100, 3);
    world.pass(ms(130));
    assert_eq!(world.frozen(), [1, 3]);
    world.tell(QueueEvent::Ended(JobId(2)));
    assert_eq!(world.frozen(), [1]);
    world.pass(ms(99));
    assert_eq!(world.frozen(), [1]);
    world.tell(QueueEvent::Ended(JobId(3)));
    assert_eq!((world.frozen(), world.queue.deadline()), (vec![], None));
}

#[test]
fn plans_are_renewed_and_lapse_without_the_controller() {
    let mut world = World::gang(100, 2);
    world.pass(LEASE * 10);
    assert_eq!(world.frozen().len(), 1);
    world.now = world.now + LEASE;
    assert!(world.frozen().is_empty());
}

#[test]
fn slices_that_risk_a_timeout_are_refused() {
    let refusal = |policy, slice, jobs| LocalQueue::new(policy, slice, (0..jobs).map(JobId)).err();
    assert_eq!(refusal(Policy::Gang, MAX_FREEZE, 2), None);
    assert_eq!(refusal(Policy::Serial, Duration::MAX, 9), None);
    assert!(matches!(refusal(Policy::Gang, ms(1) / 2, 2), Some(SliceError::TooShort(_))));
    let message = refusal(Policy::Gang, ms(3000), 5).unwrap().to_string();
    assert!(message.contains("at most 2500ms"), "{message}");
}

/// Events for any job at any time, each followed by a pause in milliseconds.
fn histories() -> impl Strategy<Value = Vec<(QueueEvent, u64)>> {
    let job = || (1..=6_u64).prop_map(JobId);
    let event = prop_oneof![
        60 => job().prop_map(|job| QueueEvent::Schedulable(job, true)),
        20 => job().prop_map(|job| QueueEvent::Schedulable(job, false)),
        5 => job().prop_map(QueueEvent::Ended),
        1 => Just(QueueEvent::Drain),
    ];
    prop::collection::vec((event, 0..40_u64), 0..80)
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn one_job_runs_and_none_waits_longer_than_a_round(
        slice in 1..30_u64, jobs in 1..=5_u64, history in histories(),
    ) {
        let mut world = World::new(Policy::Gang, slice, jobs);
        let mut waited: BTreeMap<u64, u64> = BTreeMap::new();
        let mut drained = false;
        for (event, pause) in history {
            world.tell(event);
            drained |= event == QueueEvent::Drain;
            waited.retain(|job, _| world.frozen().contains(job));
            for _ in 0..pause {
                let frozen = world.frozen();
                let expected = if drained { 0 } else { world.schedulable.len().saturating_sub(1) };
                prop_assert_eq!(frozen.len(), expected);
                for job in frozen {
                    prop_assert!(world.schedulable.contains(&JobId(job)));
                    *waited.entry(job).or_default() += 1;
                    prop_assert!(waited[&job] <= (jobs - 1) * slice);
                }
                world.pass(ms(1));
                waited.retain(|job, _| world.frozen().contains(job));
            }
        }
    }

    #[test]
    fn steady_jobs_get_equal_shares(slice in 1..30_u64, jobs in 2..=5_u64, start in 0..9000_u64) {
        let mut world = World::gang(slice, jobs);
        world.pass(ms(start));
        let mut waited: BTreeMap<u64, u64> = BTreeMap::new();
        for _ in 0..jobs * slice {
            for job in world.frozen() {
                *waited.entry(job).or_default() += 1;
            }
            world.pass(ms(1));
        }
        prop_assert_eq!(waited, (1..=jobs).map(|job| (job, (jobs - 1) * slice)).collect());
    }

    #[test]
    fn jobs_start_once_and_in_order_and_only_some_policies_freeze(
        policy in prop::sample::select(&Policy::ALL[..]), jobs in 1..=5_u64, history in histories(),
    ) {
        let mut world = World::new(policy, 10, jobs);
        let mut expected = jobs;
        for (event, pause) in history {
            if event == QueueEvent::Drain {
                expected = world.launched.len() as u64;
            }
            world.tell(event);
            world.pass(ms(pause));
            prop_assert!(policy.freezes() || world.plan.slots.is_empty());
            prop_assert!(policy != Policy::Serial || world.alive.len() <= 1);
            prop_assert_eq!(world.queue.is_done(), world.alive.is_empty());
        }
        while let Some(&job) = world.alive.first() {
            world.tell(QueueEvent::Ended(job));
        }
        prop_assert_eq!(world.launched, (1..=expected).map(JobId).collect::<Vec<_>>());
    }
}

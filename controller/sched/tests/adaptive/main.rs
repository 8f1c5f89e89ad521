//! Drives the adaptive policy on a virtual clock. A speed of 1 is a job's speed alone.

mod model;

use std::time::Duration;

use lockstep_model::{Description, JobId, StopWith};
use lockstep_sched::{AdaptiveMode, QueueEvent};
use model::{Behaviour, Simulation};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn step_s() -> impl Strategy<Value = f64> {
    prop_oneof![0.0005..0.004, 0.004..0.025]
}

fn busy() -> impl Strategy<Value = Behaviour> {
    prop_oneof![
        4 => (0..2_usize, step_s()).prop_map(|(heavy, step_s)| Behaviour::skewed(heavy, step_s)),
        1 => Just(Behaviour::HOT),
        1 => Just(Behaviour::FRAGILE),
    ]
}

fn any_behaviour() -> impl Strategy<Value = Behaviour> {
    prop_oneof![3 => busy(), 1 => Just(Behaviour::ASLEEP)]
}

fn skewed_pair(step_s: f64) -> [Behaviour; 2] {
    [0, 1].map(|heavy| Behaviour::skewed(heavy, step_s))
}

fn total(speeds: &[f64]) -> f64 {
    speeds.iter().sum()
}

#[test]
fn hot_jobs_are_never_tried() {
    let mut simulation = Simulation::new(&[Behaviour::HOT, Behaviour::skewed(0, 0.002)]);
    assert!(total(&simulation.run(5000)) > 0.999);
    assert_eq!(simulation.stats().trials, 0);
    assert!(simulation.stats().modes[&AdaptiveMode::TightlyCoupled] > Duration::from_secs(4));
}

#[test]
fn a_young_job_that_has_lost_probes_is_not_tried_yet() {
    let mut simulation = Simulation::new(&skewed_pair(0.002));
    simulation.jobs.iter_mut().for_each(|job| job.activity.exact = false);
    simulation.run(700);
    assert_eq!(simulation.stats().trials, 0);
    simulation.run(1300);
    assert_eq!(simulation.stats().trials, 1);
}

#[test]
fn a_job_that_must_be_warned_is_never_parked() {
    let mut simulation = Simulation::new(&skewed_pair(0.002));
    let description = Description { interactive: None, stop_with: Some(StopWith::Signal(10)) };
    simulation.tell(QueueEvent::Described(JobId(1), description));
    simulation.run(3000);
    assert_eq!(simulation.stats().trials, 0);
}

#[test]
fn a_sleeper_gives_up_its_slice_and_gets_it_back() {
    let mut simulation = Simulation::new(&[Behaviour::HOT, Behaviour::ASLEEP]);
    simulation.run(400);
    assert!(simulation.run(2000)[0] > 0.999);
    simulation.jobs[1].behaviour = Behaviour::HOT;
    simulation.run(200);
    let speeds = simulation.run(4000);
    assert!(speeds.iter().all(|speed| (0.47..0.53).contains(speed)), "{speeds:?}");
}

#[test]
fn a_busy_job_that_cannot_be_frozen_goes_first_and_the_other_is_not_starved() {
    let mut simulation = Simulation::new(&[Behaviour::HOT; 2]);
    simulation.tell(QueueEvent::Schedulable(JobId(1), false));
    simulation.run(200);
    let speeds = simulation.run(30_000);
    assert!(speeds[1] > 0.99 && speeds[0] > 0.0, "{speeds:?}");
    assert!(simulation.jobs[0].longest_freeze <= Duration::from_secs(10));
    assert!(simulation.stats().modes[&AdaptiveMode::Unfreezable] > Duration::from_secs(29));
}

#[test]
fn a_newcomer_gives_a_failed_pair_another_chance() {
    let [a, b] = skewed_pair(0.002);
    let mut simulation = Simulation::new(&[a, a, Behaviour::ASLEEP]);
    simulation.tell(QueueEvent::Schedulable(JobId(2), false));
    simulation.run(45_000);
    simulation.jobs[2].behaviour = b;
    simulation.tell(QueueEvent::Schedulable(JobId(2), true));
    simulation.run(1000);
    assert!(total(&simulation.run(3000)) > 1.25);
}

#[test]
fn measuring_again_costs_under_one_percent() {
    let mut simulation = Simulation::new(&skewed_pair(0.002));
    assert!(total(&simulation.run(120_000)) > 0.99 * 2.0 * 0.97 / 1.2);
    assert!(simulation.stats().trials > 3);
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        max_shrink_iters: 16,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_skewed_pair_gains_from_the_start_and_the_estimate_is_near(step_s in step_s()) {
        let mut simulation = Simulation::new(&skewed_pair(step_s));
        let total = total(&simulation.run(4500));
        prop_assert!(1.0 / total < 0.64, "{total}");
        let error = simulation.stats().gained_s / ((total - 1.0) * 4.5) - 1.0;
        prop_assert!(error.abs() < 0.3, "{error}");
    }

    #[test]
    fn useless_trials_are_abandoned_and_grow_rare(step_s in step_s(), tolerance in 0.3..0.95) {
        let job = Behaviour { tolerance, ..Behaviour::skewed(0, step_s) };
        let mut simulation = Simulation::new(&[job, job]);
        prop_assert!(total(&simulation.run(7000)) > 1.0 / 1.05);
        prop_assert!(total(&simulation.run(60_000)) > 0.98);
        prop_assert!((1..=12).contains(&simulation.stats().trials), "{:?}", simulation.stats());
    }

    #[test]
    fn shares_are_fair(jobs in prop_oneof![prop::collection::vec(busy(), 2), prop::collection::vec(busy(), 5)]) {
        let speeds = Simulation::new(&jobs).run(30_000);
        prop_assert!(speeds.iter().all(|speed| speed * jobs.len() as f64 > 0.88), "{speeds:?}");
    }

    #[test]
    fn a_coupled_job_does_not_keep_four_others_from_sharing(
        step_s in step_s(), coupled in prop::sample::select(&[Behaviour::HOT, Behaviour::FRAGILE][..]),
    ) {
        let [a, b] = skewed_pair(step_s);
        let speeds = Simulation::new(&[coupled, a, b, a, b]).run(30_000);
        prop_assert!(speeds[0] > 0.18 && speeds[1..].iter().all(|&it| it > 0.28), "{speeds:?}");
    }

    #[test]
    fn a_change_of_behaviour_is_followed(step_s in step_s(), after in 300..6000_u32) {
        let mut simulation = Simulation::new(&skewed_pair(step_s));
        simulation.run(after);
        for job in &mut simulation.jobs {
            job.behaviour = Behaviour::HOT;
        }
        simulation.run(1000);
        prop_assert!(total(&simulation.run(4000)) > 0.99);
        for (job, it) in simulation.jobs.iter_mut().zip(skewed_pair(step_s)) {
            job.behaviour = it;
        }
        simulation.run(2500);
        prop_assert!(total(&simulation.run(4000)) > 1.5, "{:?}", simulation.stats());
    }

    #[test]
    fn an_interactive_job_goes_first_within_its_cap(other in busy(), after in 500..2000_u32) {
        let mut simulation = Simulation::new(&[other, Behaviour::ASLEEP]);
        simulation.make_interactive(1);
        simulation.run(after);
        simulation.jobs[1].behaviour = Behaviour::HOT;
        prop_assert!(simulation.run(400)[1] > 1.0 / 1.2);
        let speeds = simulation.run(10_000);
        prop_assert!(speeds[0] > 0.099 && speeds[1] > 0.89, "{speeds:?}");
    }

    #[test]
    fn every_freeze_ends_and_no_job_starves(
        count in 2..=5_usize,
        interactive in 0..3_usize,
        changes in prop::collection::vec((0..5_usize, any_behaviour(), 1..600_u32), 60),
    ) {
        // The last job always has work.
        let mut simulation = Simulation::new(&vec![Behaviour::skewed(0, 0.002); count]);
        for job in 0..interactive.min(count - 1) {
            simulation.make_interactive(job);
        }
        let mut elapsed_s = 0.0;
        for (job, behaviour, ms) in changes {
            simulation.jobs[job % (count - 1)].behaviour = behaviour;
            simulation.run(ms);
            elapsed_s += f64::from(ms) / 1e3;
        }
        let longest = simulation.jobs.iter().map(|job| job.longest_freeze).max().unwrap();
        prop_assert!(longest <= Duration::from_secs(2), "{longest:?}");
        let due = if interactive == 0 { 0.7 } else { 0.09 } / count as f64;
        prop_assert!(simulation.jobs[count - 1].progress_s > due * elapsed_s);
    }
}

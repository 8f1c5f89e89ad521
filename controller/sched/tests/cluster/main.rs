//! The cluster's state machine, with simulated agents.

mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::JobState::{Completed, Pending, Running, Timeout};
use lockstep_model::{
    Act, ClusterEvent, ExternalJob, Heartbeat, JobId, JobState, Needs, Submission, WaitReason,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use world::{MEMORY, NODE_TIMEOUT, World, job, ranks};

fn places(world: &World, id: JobId) -> Vec<(String, Vec<u32>)> {
    world.job(id).parts.into_iter().map(|part| (part.node, part.cores)).collect()
}

#[test]
fn a_job_outlasts_the_node_timeout_while_its_agent_awaits_an_upgrade() {
    let mut world = World::new(1, 1, 1);
    let id = world.start(job(ranks(1), None));
    world.restart_controller();
    for _ in 0..5 {
        world.cluster.postpone_timeout("n0");
        world.pass(NODE_TIMEOUT / 2);
    }
    world.connect(0);
    world.settle();
    assert_eq!((world.state(id), world.runs[&id]), (JobState::Running, 1));
}

#[test]
fn idle_cores_are_used_before_any_is_shared() {
    let mut world = World::new(2, 4, 2);
    let ids = [3, 4, 1, 6].map(|count| world.start(job(ranks(count), None)));
    assert_eq!(places(&world, ids[0]), [("n0".into(), vec![0, 1, 2])]);
    assert_eq!(places(&world, ids[1]), [("n1".into(), vec![0, 1, 2, 3])]);
    assert_eq!(places(&world, ids[2]), [("n0".into(), vec![3])]);
    assert_eq!(
        places(&world, ids[3]),
        [("n0".into(), vec![0, 1, 2]), ("n1".into(), vec![0, 1, 2])]
    );
    let third = world.start(job(ranks(3), None));
    assert_eq!(world.job(third).wait(), Some(WaitReason::Cores));
}

#[test]
fn jobs_share_only_if_their_memory_fits_and_neither_is_exclusive() {
    let mut world = World::new(1, 2, 2);
    let big = || job(Needs { memory_bytes: Some(MEMORY * 3 / 4), ..ranks(2) }, None);
    let [first, second] = [big(), big()].map(|it| world.start(it));
    assert_eq!(world.job(second).wait(), Some(WaitReason::Memory));
    world.cluster.act(0, second, Act::Cancel).unwrap();
    let alone =
        world.start(job(Needs { exclusive: true, memory_bytes: Some(1), ..ranks(1) }, None));
    assert_eq!(world.job(alone).wait(), Some(WaitReason::Cores));
    world.exit(first);
    let small = world.start(job(ranks(1), None));
    assert_eq!([alone, small].map(|id| world.state(id)), [Running, Pending]);
}

#[test]
fn backfill_takes_what_the_next_job_will_not_need() {
    let mut world = World::new(1, 8, 1);
    let first = world.start(job(ranks(4), Some(100)));
    let next = world.start(job(ranks(7), None));
    let later = [(2, None), (1, None), (1, None), (2, Some(101)), (2, Some(100))];
    let later = later.map(|(count, limit)| world.start(job(ranks(count), limit)));
    assert_eq!(later.map(|id| world.state(id)), [Pending, Running, Pending, Pending, Running]);
    world.pass(Duration::from_secs(101));
    assert_eq!([first, later[4], next].map(|id| world.state(id)), [Timeout, Timeout, Running]);
}

#[test]
fn other_jobs_turns_and_suspension_do_not_use_up_a_limit() {
    let mut world = World::new(1, 1, 2);
    let [limited, _] = [Some(10), None].map(|limit| world.start(job(ranks(1), limit)));
    world.cluster.act(0, limited, Act::Suspend).unwrap();
    world.pass(Duration::from_secs(60));
    assert_eq!(world.agents[0].plans.suspended, [limited].into());
    world.cluster.act(0, limited, Act::Resume).unwrap();
    world.pass(Duration::from_secs(19));
    assert_eq!(world.state(limited), Running);
    world.pass(Duration::from_secs(2));
    assert_eq!(world.state(limited), Timeout);
}

#[test]
fn jobs_with_no_core_in_common_run_together_and_all_nodes_have_one_plan() {
    let mut world = World::new(3, 1, 2);
    let [wide, left, right] = [3, 1, 1].map(|count| world.start(job(ranks(count), None)));
    let slots = |node: usize| {
        let [plan] = &world.agents[node].plans.plans[..] else {
            panic!("node {node} has no one plan")
        };
        let slots = plan.slots.iter().map(|slot| slot.jobs.iter().copied().collect::<Vec<_>>());
        (plan.epoch, slots.collect::<Vec<_>>())
    };
    let (epoch, at) = (slots(0).0, slots(0).1.iter().position(|jobs| *jobs == [wide]).unwrap());
    let others =
        [vec![JobId::ELSEWHERE, left], vec![JobId::ELSEWHERE, right], vec![JobId::ELSEWHERE]];
    for (node, others) in others.into_iter().enumerate() {
        let (own_epoch, slots) = slots(node);
        assert_eq!(
            (own_epoch, slots.len(), &slots[at], &slots[1 - at]),
            (epoch, 2, &vec![wide], &others)
        );
    }
    world.exit(wide);
    world.settle();
    assert!(world.agents.iter().all(|agent| agent.plans.plans.is_empty()));
}

#[test]
fn one_users_hopeless_or_huge_jobs_hold_up_nobody() {
    let mut world = World::new(1, 1, 1);
    let user = || lockstep_model::User { uid: 1000, ..Default::default() };
    for count in 2..=257 {
        world.cluster.submit(user(), job(ranks(count), None), 4 << 20).unwrap();
    }
    let refusal = world.cluster.submit(user(), job(ranks(1), None), 1).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "your part of the queue is full: 256 of your jobs wait already"
    );
    let other = world.start(job(ranks(1), None));
    assert_eq!(world.state(other), Running);
}

#[test]
fn adopting_spares_a_batch_systems_job_and_keeps_freezes_short() {
    let mut world = World::new(1, 1, 2);
    world.restart_with(|it| (it.adopts, it.slice) = (true, Duration::from_secs(5)));
    world.connect(0);
    world.settle();
    let external = |number: u32| ExternalJob {
        local: number.to_string(),
        cores: vec![0],
        is_batch: number == 1,
        ..ExternalJob::default()
    };
    let heartbeat = Heartbeat { external: (1..=6).map(external).collect(), ..Heartbeat::default() };
    world.cluster.handle_event(0, ClusterEvent::Heartbeat(heartbeat));
    world.settle();
    assert_eq!([1, 2].map(|id| world.state(JobId(id))), [JobState::Observed, Running]);
    let [plan] = &world.agents[0].plans.plans[..] else { panic!("there is no one plan") };
    assert!(!plan.names(JobId(1)));
    let lengths: Vec<Duration> = plan.slots.iter().map(|slot| slot.length).collect();
    assert_eq!(lengths, [lockstep_sched::MAX_FREEZE / 4; 5]);
}

#[test]
fn a_node_is_removed_only_without_its_agent_and_jobs_and_can_come_back() {
    let mut world = World::new(2, 1, 1);
    let remove = |world: &mut World, uid| world.cluster.remove(uid, &["n0".into()]);
    let names = |world: &World| world.cluster.nodes().map(|it| it.name).collect::<Vec<_>>();
    world.start(job(ranks(1), None));
    assert!(remove(&mut world, 0).unwrap_err().to_string().contains("is connected"));
    world.reboot(0);
    assert!(remove(&mut world, 0).unwrap_err().to_string().contains("still has job 1"));
    world.pass(2 * NODE_TIMEOUT);
    assert!(remove(&mut world, 1000).unwrap_err().to_string().contains("permission denied"));
    remove(&mut world, 0).unwrap();
    assert_eq!(remove(&mut world, 0).unwrap_err().to_string(), "there is no node \"n0\"");

    let wide = world.start(job(ranks(2), None));
    assert_eq!(
        (names(&world), world.job(wide).wait()),
        (vec!["n1".into()], Some(WaitReason::TooLarge))
    );
    world.connect(0);
    world.settle();
    assert_eq!(world.state(wide), Running);
    world.restart_controller();
    assert_eq!(names(&world), ["n0", "n1"]);
}

#[derive(Clone, Debug)]
enum Step {
    Submit(u32, bool),
    Deliver(usize),
    Turn,
    Exit(u64),
    Cancel(u64),
    Cut(usize),
    Connect(usize),
    Reboot(usize),
    Restart,
    Disk(bool),
    Wait(u32),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (1..=6_u32, any::<bool>()).prop_map(|(ranks, requeue)| Step::Submit(ranks, requeue)),
        40 => (0..3_usize).prop_map(Step::Deliver),
        15 => Just(Step::Turn),
        6 => (1..12_u64).prop_map(Step::Exit),
        1 => (1..12_u64).prop_map(Step::Cancel),
        2 => (0..3_usize).prop_map(Step::Cut),
        8 => (0..3_usize).prop_map(Step::Connect),
        1 => (0..3_usize).prop_map(Step::Reboot),
        1 => Just(Step::Restart),
        2 => prop::bool::weighted(0.3).prop_map(Step::Disk),
        2 => (1..40_u32).prop_map(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_fault_loses_a_job_or_runs_one_twice(steps in prop::collection::vec(step(), 1..250)) {
        let (mut world, mut accepted) = (World::new(3, 2, 2), Vec::new());
        for step in steps {
            match step {
                Step::Submit(count, requeue) => {
                    let submission = Submission { requeue, ..job(ranks(count), None) };
                    accepted.extend(world.submit(submission).map(|id| (id, requeue)));
                }
                Step::Deliver(node) => {
                    world.deliver(node);
                }
                Step::Turn => world.turn(),
                Step::Exit(id) => world.exit(JobId(id)),
                Step::Cancel(id) => {
                    let _ = world.cluster.act(0, JobId(id), Act::Cancel);
                }
                Step::Cut(node) => world.cut(node),
                Step::Connect(node) => {
                    // The service sends what it has before it takes in a new connection.
                    world.turn();
                    world.connect(node);
                }
                Step::Reboot(node) => world.reboot(node),
                Step::Restart => world.restart_controller(),
                Step::Disk(is_full) => world.is_disk_full = is_full,
                Step::Wait(ticks) => {
                    for _ in 0..ticks {
                        world.tick();
                    }
                }
            }
            let mut load: BTreeMap<_, u32> = BTreeMap::new();
            for node in world.cluster.nodes() {
                prop_assert!(node.allocated_bytes <= node.memory_bytes);
                let parts = node.jobs.iter().flat_map(|&id| places(&world, id)).filter(|it| it.0 == node.name);
                for core in parts.flat_map(|it| it.1) {
                    *load.entry((node.name.clone(), core)).or_default() += 1;
                }
            }
            prop_assert!(load.values().all(|&jobs| jobs <= 2), "{load:?}");
        }

        world.is_disk_full = false;
        world.turn();
        for node in 0..3 {
            world.connect(node);
        }
        for _ in 0..=accepted.len() {
            world.pass(NODE_TIMEOUT / 10);
            for &(id, _) in &accepted {
                world.exit(id);
            }
        }
        world.settle();
        for (id, requeue) in accepted {
            let (job, runs) = (world.job(id), world.runs.get(&id).copied().unwrap_or(0));
            let info = world.cluster.describe(0, &job);
            prop_assert!(runs <= if requeue { job.attempts } else { 1 }, "job {id} ran {runs} times");
            match info.state {
                Completed => prop_assert!(runs > 0),
                JobState::Failed => prop_assert!(info.reason.is_some_and(|it| it.starts_with("node n"))),
                state => prop_assert_eq!(state, JobState::Cancelled),
            }
        }
        prop_assert!(world.is_clean());
    }
}

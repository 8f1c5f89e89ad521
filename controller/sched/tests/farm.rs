//! The task farm's scheduler on a virtual clock.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use lockstep_sched::farm::simulation::{MpiSchedulerMode, SimulatedTask, lower_bound, makespan};
use lockstep_sched::farm::{
    CorePool, FarmScheduler, TaskDemand, TaskFate, TaskId, TaskOutcome, TaskStart,
};

fn exactly(cores: u32, cost: i64) -> TaskDemand {
    TaskDemand { min_cores: cores, max_cores: cores, cost, family: 0 }
}

fn node(cores: u32) -> CorePool {
    CorePool::new([vec![0; cores as usize]], false)
}

fn farm(cores: u32, demands: &[TaskDemand]) -> FarmScheduler {
    let mut farm = FarmScheduler::new(node(cores), 0);
    for (id, &demand) in (0..).zip(demands) {
        farm.add(TaskId(id), demand);
    }
    farm
}

/// Each task that starts, with its number of cores.
fn starts(farm: &mut FarmScheduler, now: f64) -> Vec<(u32, usize)> {
    farm.schedule(now).iter().map(|start| (start.task.0, start.cores.len())).collect()
}

fn succeed(farm: &mut FarmScheduler, task: u32, seconds: f64) {
    assert_eq!(farm.end(TaskId(task), TaskOutcome::Succeeded { seconds }), Some(TaskFate::Done));
}

fn with_true_cost(demand: TaskDemand) -> SimulatedTask {
    SimulatedTask { demand, core_seconds: demand.cost as f64 }
}

#[test]
fn a_task_gets_what_it_asks_for_and_no_core_is_kept_back() {
    assert_eq!(starts(&mut farm(8, &[exactly(8, 1)]), 0.0), [(0, 8)]);
    assert_eq!(starts(&mut farm(8, &[exactly(7, 70), exactly(1, 1)]), 0.0), [(0, 7), (1, 1)]);
}

#[test]
fn a_long_narrow_task_starts_before_short_wide_ones() {
    let mut demands = vec![exactly(2, 2); 20];
    demands.push(exactly(1, 20));
    assert_eq!(starts(&mut farm(4, &demands), 0.0)[0], (20, 1));
}

#[test]
fn a_range_takes_the_cores_that_are_free() {
    let range = TaskDemand { min_cores: 2, max_cores: 8, cost: 30, family: 0 };
    assert_eq!(starts(&mut farm(8, &[exactly(5, 500), range]), 0.0), [(0, 5), (1, 3)]);
    assert_eq!(starts(&mut farm(8, &[exactly(7, 700), range]), 0.0), [(0, 7)]);
}

#[test]
fn only_short_tasks_pass_a_wide_one_that_waits() {
    let mut farm = farm(2, &[exactly(1, 10)]);
    assert_eq!(starts(&mut farm, 0.0), [(0, 1)]);
    for (id, demand) in [(1, exactly(2, 200)), (2, exactly(1, 50)), (3, exactly(1, 5))] {
        farm.add(TaskId(id), demand);
    }
    assert_eq!(starts(&mut farm, 0.0), [(3, 1)]);
    succeed(&mut farm, 3, 5.0);
    assert_eq!(starts(&mut farm, 5.0), []);
    succeed(&mut farm, 0, 10.0);
    assert_eq!(starts(&mut farm, 10.0), [(1, 2)]);
}

#[test]
fn a_family_that_proves_slow_moves_ahead() {
    let [quick, slow] =
        [(0, 2), (1, 1)].map(|(family, cost)| TaskDemand { family, ..exactly(1, cost) });
    let mut farm = farm(1, &[quick, slow]);
    assert_eq!(starts(&mut farm.clone(), 0.0), [(0, 1)]);
    assert_eq!(farm.time_left(0.0), None);
    farm.learn_from_earlier_run(quick, 1.0);
    farm.learn_from_earlier_run(slow, 100.0);
    assert_eq!(starts(&mut farm, 0.0), [(1, 1)]);
}

#[test]
fn the_time_left_is_learnt_from_finished_tasks() {
    let mut farm = farm(2, &[exactly(1, 1000); 10]);
    starts(&mut farm, 0.0);
    for task in 0..2 {
        succeed(&mut farm, task, 3.0);
    }
    starts(&mut farm, 3.0);
    assert!((farm.time_left(4.0).unwrap() - 11.0).abs() < 1e-9);
}

#[test]
fn the_model_of_mpi_scheduler_reproduces_its_documented_example() {
    // On 16 cores, the first task gets 7 of its 8 cores, and the last waits for the 4 that the
    // second frees at time 10.
    let tasks = [(8, 90), (5, 40), (4, 60), (1, 5)]
        .map(|(cores, cost)| with_true_cost(exactly(cores, cost)));
    assert_eq!(MpiSchedulerMode::Split.makespan(16, &tasks[..1]), 90.0 / 7.0);
    assert_eq!(MpiSchedulerMode::Split.makespan(16, &tasks), 15.0);
}

#[test]
fn heavy_tailed_farms_end_near_the_bound_even_with_wrong_costs() {
    let mut random = Rng::with_seed(1);
    for cores in [16, 64, 256] {
        let task = |_| {
            let width = if random.bool() { 1 } else { random.u32(1..=cores / 4) };
            let seconds = 1000.0 * (1.0 - random.f64()).powf(-1.0 / 1.5);
            let task = with_true_cost(exactly(width, seconds as i64 * i64::from(width)));
            SimulatedTask { core_seconds: task.core_seconds * (0.8 + 0.4 * random.f64()), ..task }
        };
        let tasks: Vec<SimulatedTask> = (0..cores * 8).map(task).collect();
        let ours = makespan(node(cores), &tasks);
        assert!(ours <= 1.1 * lower_bound(cores, &tasks), "{cores} cores");
        for reference in [MpiSchedulerMode::Split, MpiSchedulerMode::Fork] {
            assert!(ours <= reference.makespan(cores, &tasks), "{cores} cores, {reference:?}");
        }
    }
}

/// Tasks arrive, fail and are interrupted at random, and sometimes a node is lost.
#[test]
fn no_core_is_given_twice_and_no_task_is_lost() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let sockets = |_| (0..random.u32(1..9)).map(|core| core / 3).collect();
        let nodes: Vec<Vec<u32>> = (0..seed % 4 + 1).map(sockets).collect();
        let (pool, retries) = (CorePool::new(nodes, random.bool()), random.u32(0..3));
        let (widest, mut farm) = (pool.widest(), FarmScheduler::new(pool, retries));
        let (mut demands, mut running) = (Vec::new(), BTreeMap::<TaskId, TaskStart>::new());
        let (mut ended, mut lost, mut now) = (BTreeSet::new(), None, 0.0);
        while demands.len() < 60 || !running.is_empty() {
            if !running.is_empty() {
                let task = *random.choice(running.keys()).unwrap();
                let seconds = random.f64();
                let outcomes = [
                    TaskOutcome::Succeeded { seconds },
                    TaskOutcome::Failed,
                    TaskOutcome::Interrupted,
                ];
                let (outcome, start) =
                    (outcomes[random.usize(0..3)], running.remove(&task).unwrap());
                let fate = farm.end(task, outcome).unwrap();
                let is_last_attempt =
                    outcome == TaskOutcome::Failed && start.attempt == retries + 1;
                assert_eq!(fate == TaskFate::Failed, is_last_attempt);
                assert!(fate == TaskFate::Requeued || ended.insert(task));
                now += seconds;
            }
            if seed % 3 == 0 && demands.len() > 40 {
                farm.lose_node(*lost.insert(0));
            }
            for _ in 0..random.usize(0..9).min(60 - demands.len()) {
                let max_cores = random.u32(1..=widest);
                let cost = [random.i64(..), random.i64(0..100)][usize::from(seed % 2 == 0)];
                let demand = TaskDemand {
                    min_cores: random.u32(1..=max_cores),
                    max_cores,
                    cost,
                    family: random.u16(0..3),
                };
                farm.add(TaskId(demands.len() as u32), demand);
                demands.push(demand);
            }
            for start in farm.schedule(now) {
                let TaskDemand { min_cores, max_cores, .. } = demands[start.task.0 as usize];
                assert!(
                    (min_cores..=max_cores).contains(&(start.cores.len() as u32)),
                    "seed {seed}"
                );
                let is_busy = |core| running.values().any(|other| other.cores.contains(core));
                assert!(!start.cores.iter().any(|core| is_busy(core) || Some(core.node) == lost));
                assert!(
                    !ended.contains(&start.task) && running.insert(start.task, start).is_none()
                );
            }
        }
        let is_left = |&(id, _): &(u32, &TaskDemand)| !ended.contains(&TaskId(id));
        let left: Vec<_> = (0..).zip(&demands).filter(is_left).collect();
        assert_eq!(left.len(), farm.waiting());
        assert!(left.iter().all(|(_, it)| it.min_cores > farm.pool().widest()), "seed {seed}");
    }
}

//! Simulates a farm under our scheduler and under MPIScheduler's, for `--check` and benchmarks.
//!
//! Tasks are assumed to scale perfectly: each takes its work divided by its cores.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::end_queue::EndQueue;
use super::pool::CorePool;
use super::scheduler::FarmScheduler;
use super::task::{TaskDemand, TaskId};

/// A task whose true work is known.
#[derive(Clone, Copy, Debug)]
pub struct SimulatedTask {
    /// The demand that the scheduler sees.
    pub demand: TaskDemand,
    /// The core-seconds that the task really needs, which may be at odds with its cost.
    pub core_seconds: f64,
}

/// The time that our scheduler takes to finish all tasks.
pub fn makespan(pool: CorePool, tasks: &[SimulatedTask]) -> f64 {
    let mut farm = FarmScheduler::new(pool, 0);
    for (id, task) in (0..).zip(tasks) {
        farm.add(TaskId(id), task.demand);
    }
    farm.choose_rule_by_dry_runs();
    farm.simulate(|id, running| tasks[id.0 as usize].core_seconds / running.cores.len() as f64)
}

/// A lower bound on the makespan: no schedule beats all work spread evenly, or the longest task on
/// all the cores that it can use.
pub fn lower_bound(cores: u32, tasks: &[SimulatedTask]) -> f64 {
    let spread = tasks.iter().map(|task| task.core_seconds).sum::<f64>() / f64::from(cores);
    let alone =
        |task: &SimulatedTask| task.core_seconds / f64::from(task.demand.max_cores.min(cores));
    tasks.iter().map(alone).fold(spread, f64::max)
}

/// MPIScheduler's two ways of allocating cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiSchedulerMode {
    /// Requests are rounded down to the core count halved some number of times, and one core is
    /// kept for the master process.
    Split,
    /// Requests are not rounded, and all cores run tasks.
    Fork,
}

impl MpiSchedulerMode {
    /// The time that MPIScheduler takes to finish all tasks. It starts the widest and then the
    /// costliest first, on blocks of cores that are halved to fit and never merge again.
    pub fn makespan(self, cores: u32, tasks: &[SimulatedTask]) -> f64 {
        let size = |task: &SimulatedTask| match self {
            Self::Fork => task.demand.max_cores,
            Self::Split => (0..u32::BITS)
                .map(|halvings| cores >> halvings)
                .find(|&size| size <= task.demand.max_cores)
                .unwrap_or(1),
        };
        let mut order: Vec<&SimulatedTask> = tasks.iter().collect();
        order.sort_by_key(|task| Reverse((size(task), task.demand.cost)));
        let mut blocks = VecDeque::from([cores - u32::from(self == Self::Split)]);
        let (mut now, mut last, mut ends) = (0.0, 0.0_f64, EndQueue::new());
        for task in order {
            let Some((time, mut block)) =
                blocks.pop_front().map(|it| (now, it)).or_else(|| ends.pop())
            else {
                return f64::INFINITY;
            };
            now = time;
            while block > size(task) {
                blocks.push_back(block - block / 2);
                block /= 2;
            }
            let end = now + task.core_seconds / f64::from(block);
            ends.push(end, block);
            last = last.max(end);
        }
        last
    }
}

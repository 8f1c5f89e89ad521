//! Farms on a virtual clock, under our scheduler and under MPIScheduler's rule.
//!
//! Tasks scale perfectly: each takes its work divided by the cores that it is given.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::end_queue::EndQueue;
use super::pool::CorePool;
use super::scheduler::FarmScheduler;
use super::task::{TaskDemand, TaskId};

/// A task whose true work is known.
#[derive(Clone, Copy, Debug)]
pub struct SimulatedTask {
    /// What the scheduler is told.
    pub demand: TaskDemand,
    /// What it really takes.
    pub core_seconds: f64,
}

/// The time that our scheduler takes.
pub fn makespan(pool: CorePool, tasks: &[SimulatedTask]) -> f64 {
    let mut farm = FarmScheduler::new(pool, 0);
    (0..).zip(tasks).for_each(|(id, task)| farm.add(TaskId(id), task.demand));
    farm.choose_rule_by_dry_runs();
    farm.simulate(|id, running| tasks[id.0 as usize].core_seconds / running.cores.len() as f64)
}

/// No schedule beats all work spread evenly, or the longest task at its full width.
pub fn lower_bound(cores: u32, tasks: &[SimulatedTask]) -> f64 {
    let spread = tasks.iter().map(|task| task.core_seconds).sum::<f64>() / f64::from(cores);
    let alone =
        |task: &SimulatedTask| task.core_seconds / f64::from(task.demand.max_cores.min(cores));
    tasks.iter().map(alone).fold(spread, f64::max)
}

/// MPIScheduler's ways of allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiSchedulerMode {
    /// Requests are rounded down by halving, and one core only coordinates.
    Split,
    /// Requests are taken as they are, and all cores work.
    Fork,
}

impl MpiSchedulerMode {
    /// The time that it takes: widest and then costliest first, from a queue of blocks that are
    /// halved to fit and never merge.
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

//! A farm's cores and its waiting and running tasks, with estimates of the time that they need.

use std::collections::BTreeMap;

use super::backlog::{Backlog, work};
use super::pool::{CorePool, PoolCore};
use super::task::TaskId;

#[derive(Clone, Debug)]
pub(super) struct RunningTask {
    pub class: usize,
    pub cost: i64,
    pub cores: Vec<PoolCore>,
    pub since: f64,
}

#[derive(Clone, Debug)]
pub(super) struct FarmState {
    pub pool: CorePool,
    pub backlog: Backlog,
    pub running: BTreeMap<TaskId, RunningTask>,
}

impl FarmState {
    /// The expected core-seconds of a task of this class and cost.
    pub fn core_seconds(&self, class: usize, cost: i64) -> f64 {
        work(cost) * self.backlog.price(class)
    }

    /// A running task's expected remaining seconds. An overdue task is expected to need as long
    /// again as it is already late.
    pub fn seconds_left(&self, task: &RunningTask, now: f64) -> f64 {
        let expected = self.core_seconds(task.class, task.cost) / task.cores.len() as f64;
        (expected - (now - task.since)).abs()
    }

    /// The farm's remaining seconds, if all work were spread evenly over the cores.
    pub fn horizon(&self, now: f64) -> f64 {
        let left = |task: &RunningTask| self.seconds_left(task, now) * task.cores.len() as f64;
        let running: f64 = self.running.values().map(left).sum();
        (self.backlog.waiting_core_seconds() + running) / f64::from(self.pool.size().max(1))
    }
}

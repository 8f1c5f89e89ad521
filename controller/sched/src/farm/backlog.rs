//! The waiting tasks, and the prices from which their run times are estimated.
//!
//! Tasks of one family and one range of cores form a class. Each class learns its own price, in
//! core-seconds per unit of cost. So a program that scales badly, or a kind of task whose cost was
//! underestimated, starts earlier.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::task::{TaskDemand, TaskId};

/// A task's cost and id. The costliest task sorts last; among equal costs, the lowest id does.
pub(super) type WaitingTask = (i64, Reverse<TaskId>);

/// A cost as an amount of work. It is at least 1, since users may give a cost of zero or less.
pub(super) fn work(cost: i64) -> f64 {
    cost.max(1) as f64
}

/// Sums over finished tasks, from which a price follows.
#[derive(Clone, Copy, Debug, Default)]
struct CostHistory {
    tasks: f64,
    work: f64,
    core_seconds: f64,
}

impl CostHistory {
    fn price(self) -> Option<f64> {
        (self.tasks > 0.0).then(|| (self.core_seconds / self.work).max(f64::MIN_POSITIVE))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct TaskClass {
    pub min_cores: u32,
    pub max_cores: u32,
    pub waiting: BTreeSet<WaitingTask>,
    waiting_work: f64,
    history: CostHistory,
    /// A lower bound on the price, from the time that unfinished tasks have used so far.
    min_price: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Backlog {
    pub classes: Vec<TaskClass>,
    index: BTreeMap<(u32, u32, u16), usize>,
    history: CostHistory,
    len: usize,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn class_of(&mut self, demand: TaskDemand) -> usize {
        let TaskDemand { min_cores, max_cores, family, .. } = demand;
        *self.index.entry((min_cores, max_cores, family)).or_insert_with(|| {
            self.classes.push(TaskClass { min_cores, max_cores, ..TaskClass::default() });
            self.classes.len() - 1
        })
    }

    pub fn push(&mut self, class: usize, entry: WaitingTask) {
        let class = &mut self.classes[class];
        class.waiting.insert(entry);
        class.waiting_work += work(entry.0);
        self.len += 1;
    }

    pub fn remove(&mut self, class: usize, entry: WaitingTask) {
        let class = &mut self.classes[class];
        class.waiting.remove(&entry);
        // Floating-point sums lose small costs beside huge ones, so keep at least 1 for each task.
        class.waiting_work = (class.waiting_work - work(entry.0)).max(class.waiting.len() as f64);
        self.len -= 1;
    }

    pub fn learn(&mut self, class: usize, cost: i64, core_seconds: f64) {
        for history in [&mut self.history, &mut self.classes[class].history] {
            history.tasks += 1.0;
            history.work += work(cost);
            history.core_seconds += core_seconds;
        }
    }

    /// Raises a class's minimum price, given that an unfinished task has already used
    /// `core_seconds`.
    pub fn learn_from_running(&mut self, class: usize, cost: i64, core_seconds: f64) {
        let least = &mut self.classes[class].min_price;
        *least = least.max(core_seconds / work(cost));
    }

    /// Whether estimates are in seconds. Until a task has finished there is no price, and they
    /// serve only to compare tasks.
    pub fn knows_seconds(&self) -> bool {
        self.history.tasks > 0.0
    }

    /// A class's core-seconds per unit of cost. The price over all classes is averaged in with the
    /// weight of one task, which steadies a class that has few finished tasks.
    pub fn price(&self, class: usize) -> f64 {
        let Some(overall) = self.history.price() else { return 1.0 };
        let TaskClass { history, min_price, .. } = self.classes[class];
        match history.price() {
            Some(own) => (own * history.tasks + overall) / (history.tasks + 1.0),
            None => overall.max(min_price),
        }
    }

    pub fn waiting_core_seconds(&self) -> f64 {
        let classes = self.classes.iter().enumerate();
        classes.map(|(index, class)| class.waiting_work * self.price(index)).sum()
    }

    /// The expected run time of the longest waiting task, on all the cores that it can use.
    pub fn longest_seconds(&self) -> f64 {
        let longest = |(index, class): (usize, &TaskClass)| {
            Some(work(class.waiting.last()?.0) * self.price(index) / f64::from(class.max_cores))
        };
        self.classes.iter().enumerate().filter_map(longest).fold(0.0, f64::max)
    }
}

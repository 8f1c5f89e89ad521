//! The tasks that wait, and how long tasks are expected to take.
//!
//! Tasks of one family and width form a class. A class learns its own price of a unit of cost, so
//! a program that scales badly, or a kind of task that was underrated, moves up the order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::task::{TaskDemand, TaskId};

/// Sorts the costliest task last, and of equals the one that was added first.
pub(super) type WaitingTask = (i64, Reverse<TaskId>);

/// A cost of zero or less is still some work.
pub(super) fn work(cost: i64) -> f64 {
    cost.max(1) as f64
}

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
    /// What tasks that still run have shown the price to be at least.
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
        // Rounding can lose small costs beside huge ones.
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

    /// Notes that a task has used `core_seconds` and has not finished.
    pub fn learn_from_running(&mut self, class: usize, cost: i64, core_seconds: f64) {
        let least = &mut self.classes[class].min_price;
        *least = least.max(core_seconds / work(cost));
    }

    /// Until a task has finished, costs have no unit and estimates serve only to compare.
    pub fn knows_seconds(&self) -> bool {
        self.history.tasks > 0.0
    }

    /// Core-seconds for a unit of cost. The price over all classes counts as one more task.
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

    pub fn longest_seconds(&self) -> f64 {
        let longest = |(index, class): (usize, &TaskClass)| {
            Some(work(class.waiting.last()?.0) * self.price(index) / f64::from(class.max_cores))
        };
        self.classes.iter().enumerate().filter_map(longest).fold(0.0, f64::max)
    }
}

//! The scheduler's state machine: adds tasks, starts them, and retries those that fail.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::backlog::Backlog;
use super::choice::{OrderingRule, SchedulingPass};
use super::end_queue::EndQueue;
use super::pool::CorePool;
use super::state::{FarmState, RunningTask};
use super::task::{TaskDemand, TaskFate, TaskId, TaskOutcome, TaskStart};

/// A bound on the work of all dry runs together, which comes to about a second.
const MAX_DRY_RUN_STEPS: usize = 50_000_000;
/// The dry runs stop at the first makespan within this factor of the lower bound.
const GOOD_ENOUGH: f64 = 1.0001;

/// Decides which of a farm's tasks run on which cores, and when.
#[derive(Clone, Debug)]
pub struct FarmScheduler {
    state: FarmState,
    failures: BTreeMap<TaskId, u32>,
    retries: u32,
    rule: OrderingRule,
}

impl FarmScheduler {
    /// A scheduler with no tasks. A task that fails runs up to `retries` more times.
    pub fn new(pool: CorePool, retries: u32) -> Self {
        let state = FarmState { pool, backlog: Backlog::default(), running: BTreeMap::new() };
        Self { state, failures: BTreeMap::new(), retries, rule: OrderingRule::DEFAULT }
    }

    /// The farm's cores.
    pub fn pool(&self) -> &CorePool {
        &self.state.pool
    }

    /// Adds a task, also while others run. A task that is too wide for the pool waits forever.
    pub fn add(&mut self, task: TaskId, demand: TaskDemand) {
        let class = self.state.backlog.class_of(demand);
        self.state.backlog.push(class, (demand.cost, Reverse(task)));
    }

    /// Updates the prices from a task that finished in an earlier run of the farm.
    pub fn learn_from_earlier_run(&mut self, demand: TaskDemand, core_seconds: f64) {
        let class = self.state.backlog.class_of(demand);
        self.state.backlog.learn(class, demand.cost, core_seconds);
    }

    /// Simulates the farm with its estimated run times under several ordering rules, and keeps the
    /// rule that finishes soonest. A large farm tries fewer rules, or none. Call it before the
    /// first task starts.
    pub fn choose_rule_by_dry_runs(&mut self) {
        let classes = self.state.backlog.classes.len();
        let busy = self.state.backlog.len().min(self.state.pool.size() as usize);
        let rules =
            MAX_DRY_RUN_STEPS / (self.state.backlog.len() * (100 + busy + 4 * classes)).max(1);
        if classes < 2 || rules < 2 {
            return;
        }
        let expected = |_, task: &RunningTask| {
            self.state.core_seconds(task.class, task.cost) / task.cores.len() as f64
        };
        let makespan = |rule| (Self { rule, ..self.clone() }.simulate(expected), rule);
        let ideal = self.state.horizon(0.0).max(self.state.backlog.longest_seconds());
        let mut best = (f64::INFINITY, self.rule);
        // Shuffled rules shorten the makespan by 1% at most, so they get only an eighth of the
        // runs.
        for rule in OrderingRule::all(rules / 8).take(rules) {
            best = std::cmp::min_by(best, makespan(rule), |a, b| a.0.total_cmp(&b.0));
            if best.0 <= ideal * GOOD_ENOUGH {
                break;
            }
        }
        self.rule = best.1;
    }

    /// The tasks to start now.
    pub fn schedule(&mut self, now: f64) -> Vec<TaskStart> {
        if self.state.backlog.classes.len() > 1 {
            for task in self.state.running.values() {
                let used = (now - task.since) * task.cores.len() as f64;
                self.state.backlog.learn_from_running(task.class, task.cost, used);
            }
        }
        let (mut pass, mut starts) = (SchedulingPass::new(&self.state, self.rule, now), Vec::new());
        while let Some(choice) = pass.next(&self.state) {
            let (class, (cost, Reverse(task))) = (choice.class, choice.entry);
            self.state.backlog.remove(class, choice.entry);
            let cores = self.state.pool.take(choice.width, choice.avoid);
            self.state
                .running
                .insert(task, RunningTask { class, cost, cores: cores.clone(), since: now });
            let attempt = self.failures.get(&task).map_or(1, |failures| failures + 1);
            starts.push(TaskStart { task, cores, attempt });
        }
        starts
    }

    /// Records a task's end and frees its cores. `None` if the task was not running.
    pub fn end(&mut self, task: TaskId, outcome: TaskOutcome) -> Option<TaskFate> {
        let RunningTask { class, cost, cores, .. } = self.state.running.remove(&task)?;
        self.state.pool.release(&cores);
        match outcome {
            TaskOutcome::Succeeded { seconds } => {
                self.state.backlog.learn(class, cost, seconds * cores.len() as f64);
                return Some(TaskFate::Done);
            }
            TaskOutcome::Failed => {
                let failures = self.failures.entry(task).or_default();
                if *failures == self.retries {
                    return Some(TaskFate::Failed);
                }
                *failures += 1;
            }
            TaskOutcome::Interrupted => {}
        }
        self.state.backlog.push(class, (cost, Reverse(task)));
        Some(TaskFate::Requeued)
    }

    /// Takes a node out of use. The caller must still report the end of each task that runs there.
    pub fn lose_node(&mut self, node: usize) {
        self.state.pool.lose(node);
    }

    /// How many tasks wait.
    pub fn waiting(&self) -> usize {
        self.state.backlog.len()
    }

    /// The expected seconds until all tasks have ended. `None` until one task has finished.
    pub fn time_left(&self, now: f64) -> Option<f64> {
        let running = self.state.running.values().map(|task| self.state.seconds_left(task, now));
        let longest = running.fold(self.state.backlog.longest_seconds(), f64::max);
        self.state.backlog.knows_seconds().then(|| longest.max(self.state.horizon(now)))
    }

    /// Runs all tasks on a virtual clock and returns the makespan. `seconds` gives a started task's
    /// run time.
    pub(super) fn simulate(mut self, seconds: impl Fn(TaskId, &RunningTask) -> f64) -> f64 {
        let (mut now, mut ends) = (0.0, EndQueue::new());
        loop {
            for TaskStart { task, .. } in self.schedule(now) {
                ends.push(now + seconds(task, &self.state.running[&task]), task);
            }
            let Some((time, task)) = ends.pop() else { return now };
            now = time;
            let seconds = seconds(task, &self.state.running[&task]);
            self.end(task, TaskOutcome::Succeeded { seconds });
        }
    }
}

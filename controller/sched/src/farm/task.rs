//! A task as the scheduler sees it: its demand, its start and its end.

use super::pool::PoolCore;

/// Identifies a task. Among tasks of equal priority, the lowest id starts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// What a task asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskDemand {
    /// The task waits until it can have this many cores. At least 1.
    pub min_cores: u32,
    /// The task never gets more cores than this.
    pub max_cores: u32,
    /// The task's work on one core, in any unit.
    pub cost: i64,
    /// A group of tasks whose costs are expected to be wrong by the same factor.
    pub family: u16,
}

/// A task to start now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskStart {
    /// The task's id.
    pub task: TaskId,
    /// The task's cores, sorted by node and index. No other task gets them until it ends.
    pub cores: Vec<PoolCore>,
    /// The number of this attempt: one more than the task's failures so far.
    pub attempt: u32,
}

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskOutcome {
    /// The task finished successfully.
    Succeeded {
        /// The task's run time.
        seconds: f64,
    },
    /// The task failed or timed out.
    Failed,
    /// The farm stopped the task, or lost its node. This does not count as an attempt.
    Interrupted,
}

/// What becomes of a task that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskFate {
    /// The task is done.
    Done,
    /// The task waits to run again.
    Requeued,
    /// The task failed, and has no retries left.
    Failed,
}

//! A task as the scheduler sees it: its demand, its start and its end.

use super::pool::PoolCore;

/// Names a task. Of equal tasks, the one with the lower number starts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// What a task asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskDemand {
    /// It waits until it can have this many cores: 1 or more.
    pub min_cores: u32,
    /// It has no use for more than this.
    pub max_cores: u32,
    /// Its sequential work, in any unit.
    pub cost: i64,
    /// Tasks of one family are expected to misjudge their costs alike.
    pub family: u16,
}

/// A task to start now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskStart {
    /// Which.
    pub task: TaskId,
    /// Its cores, in order. No other task has them until it ends.
    pub cores: Vec<PoolCore>,
    /// One more than the number of times that it has failed.
    pub attempt: u32,
}

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskOutcome {
    /// It did its work.
    Succeeded {
        /// In this time.
        seconds: f64,
    },
    /// It failed or ran out of time.
    Failed,
    /// It was cut short through no fault of its own, which uses up no attempt.
    Interrupted,
}

/// What becomes of a task that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskFate {
    /// It is done.
    Done,
    /// It waits to run again.
    Requeued,
    /// It has used up its attempts.
    Failed,
}

//! The task farm's scheduler: tasks, their ends and the time go in, and starts come out.
//!
//! Times are seconds from any origin. A task is expected to take its cost, times a price that is
//! learnt from finished tasks, divided by its cores.

mod backlog;
mod choice;
mod end_queue;
mod pool;
mod scheduler;
pub mod simulation;
mod state;
mod task;

pub use self::pool::{CorePool, PoolCore};
pub use self::scheduler::FarmScheduler;
pub use self::task::{TaskDemand, TaskFate, TaskId, TaskOutcome, TaskStart};

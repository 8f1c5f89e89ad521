//! The task farm's scheduler. It takes tasks, their ends and the time, and returns the tasks to
//! start.
//!
//! Times are seconds from any origin. A task's expected run time is its cost, times a *price* in
//! core-seconds per unit of cost, divided by its cores. Prices are learnt from finished tasks.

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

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

pub use self::pool::{Core, Pool};
pub use self::scheduler::Farm;
pub use self::task::{Demand, Fate, Outcome, Start, TaskId};

//! The processes that `mpirun` starts on each core of a task. In mpi mode that is a `wrapper`
//! around the program's rank, and in `split` mode it is the rank itself.

mod library;
mod measure;
mod mpi;
mod split;
mod startup;
mod wrapper;

pub use self::measure::{RankTimes, efficiency};
pub use self::split::{CallResult, TaskCall, WorldSetup, serve_calls};
pub use self::wrapper::{RankSetup, run_program, task_variables};

//! What a launcher starts on each core of a task: in mpi mode the parent of the program's rank,
//! and in split mode the rank itself.

mod library;
mod meter;
mod mpi;
mod split;
mod startup;
mod wrapper;

pub use self::meter::{Times, locate_shim};
pub use self::split::{Call, Enlistment, Return, serve_calls};
pub use self::wrapper::{Placement, run_program, task_variables};

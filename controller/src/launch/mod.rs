//! The way of a job that is submitted with `-n`, from its mapping options to its running ranks.
//!
//! 1. At submission, `prepare` turns the options into what the job needs of the cluster, and a
//!    [`RankLaunch`](lockstep_model::RankLaunch) that is stored with the job.
//! 2. On the job's first node, `start` maps the ranks onto the job's cores, and executes `mpirun`.
//! 3. For each rank, `mpirun` starts `pin`, which pins itself and executes the program.
//!
//! The last two steps run inside the job, as its user.

mod job;
mod mapping;
mod pin;
mod prepare;
pub mod programs;
mod start;
pub mod traffic;

pub use mapping::layout_of;
pub use pin::{PIN_COMMAND, pin};
pub use prepare::{MappingRequest, prepare};
pub use start::start;

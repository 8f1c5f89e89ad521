//! All that Lockstep knows of Open MPI, Hydra, Slurm, PBS, PALS and Flux.
//!
//! | To | See |
//! |---|---|
//! | Make `mpirun`'s options | `launch_spec` says what to start, and `mpirun_options` how to say it |
//! | Find a program's `mpirun` | `linked_mpi`, then `find_mpirun` |
//! | Make the options of `sbatch`, `srun` and `squeue` | [`slurm_options`] |
//! | Ask Slurm about its jobs and nodes | [`squeue`], [`sinfo`] |
//! | Pin a rank to its CPUs | `pin` |
//! | Tell which rank, world and batch job a process is in | `rank_variables`, `world`, `batch_job` |
//! | Tell which nodes a batch job has | `batch_allocation` |
//! | Keep a user's own `mpirun` to a job's nodes | [`job_environment`], [`variables`] |

mod batch_allocation;
mod batch_job;
mod find_mpirun;
mod find_program;
pub mod job_environment;
mod launch_spec;
mod linked_mpi;
mod mpirun_options;
mod pin;
mod rank_variables;
pub mod sinfo;
pub mod slurm_options;
pub mod squeue;
mod srun_line;
pub mod variables;
mod world;

pub use batch_allocation::{BatchAllocation, PbsAllocation, SlurmAllocation, slurm_job_cpus};
pub use batch_job::{
    BatchJobId, batch_system_of, is_in_batch_job, is_part_of, is_slurm_node, suspension_flag,
};
pub use find_mpirun::{Mpirun, is_launcher_name};
pub use find_program::{find_program, is_executable};
pub use launch_spec::{AppContext, Exports, LaunchSpec, RankPlacement};
pub use linked_mpi::LinkedMpi;
pub use mpirun_options::MpirunOptions;
pub use pin::{CoreTable, NotPinned, pin_rank};
pub use rank_variables::{RankIdentity, RankVariables};
pub use srun_line::SrunLine;
pub use world::{NAMESPACE_VARIABLE, SPAWN_VARIABLES, identity_variables, world_key};

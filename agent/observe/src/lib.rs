//! Finds MPI ranks and accounts for their time. [`Observer`] is the entry point, and each folder is
//! one stage.

mod account;
mod binary;
mod budget;
mod counters;
mod discover;
#[doc(hidden)]
pub mod fuzz;
mod inspect;
mod probe;
mod sample;
mod service;
pub mod shim;

pub use counters::clock::RankClock;
pub use counters::monitor::{Glimpse, Watch};
pub use discover::batch::{batch_system_of, is_part_of};
pub use discover::identity::JOB_VARIABLE;
pub use discover::missing_ranks::Absence;
pub use discover::ownership::{Reservation, reserve_descendants};
pub use inspect::Roster;
pub use lockstep_sys::priority::become_punctual;
pub use service::api::{
    Budget, Config, Diagnosis, Finding, JobView, Notice, RouteChoice, Scope, Snapshot, Stage,
    StartError,
};
pub use service::diagnosis::{check_priority, diagnose};
pub use service::observer::Observer;

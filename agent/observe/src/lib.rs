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
pub use counters::monitor::{CallState, RankMonitor};
pub use discover::batch::{batch_system_of, is_part_of};
pub use discover::identity::JOB_VARIABLE;
pub use discover::missing_ranks::MissingRanks;
pub use discover::ownership::{DescendantReservation, reserve_descendants};
pub use inspect::Roster;
pub use lockstep_sys::priority::become_punctual;
pub use service::api::{
    Budget, HostCheck, HostDiagnosis, JobView, ObserverConfig, ObserverError, ObserverSnapshot,
    RankStage, RouteChoice, Scope, StageChange,
};
pub use service::diagnosis::{check_priority, diagnose};
pub use service::observer::Observer;

pub use self::{
    CallState as Glimpse, HostCheck as Finding, HostDiagnosis as Diagnosis,
    MissingRanks as Absence, ObserverConfig as Config, ObserverError as StartError,
    ObserverSnapshot as Snapshot, RankMonitor as Watch, RankStage as Stage, StageChange as Notice,
};

//! Finds the processes that map MPI, and tells which job each belongs to.
//!
//! [`mmap_events`] says which processes have loaded code. [`scan`] looks for MPI in one of them, after
//! [`ownership`] has said that it is ours. [`identity`] gives its rank, world and job.

mod bystanders;
mod identity;
mod missing_ranks;
mod mmap_events;
mod ownership;
mod scan;
mod unobservable;

pub(crate) use lockstep_sys::process::UniquePid;

pub(crate) use self::bystanders::{Bystander, find_bystander};
pub use self::identity::{JOB_VARIABLE, RUN_VARIABLE};
pub(crate) use self::identity::{ProcessIdentity, ProcessVariables, WorldKey};
pub use self::missing_ranks::MissingRanks;
pub(crate) use self::mmap_events::{
    MAX_MMAP_PAUSE, MmapEvent, MmapPacer, MmapRing, OnlineCpus, UnrelatedFiles, open_mmap_rings,
    read_mmap_events,
};
pub use self::ownership::{DescendantReservation, Invitation, Scope, reserve_descendants};
pub(crate) use self::ownership::{Ownership, ProcessOrigin, RankClaim};
pub(crate) use self::scan::{MappedMpi, OwnedProcess, ProcessScan, ScanRequest, scan_process};
pub(crate) use self::unobservable::{NO_CALLS, Unobservable};

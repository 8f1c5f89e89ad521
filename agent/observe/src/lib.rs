//! Finds MPI ranks and accounts for their time. [`Observer`] is the entry point.
//!
//! Each folder is one stage, and a stage imports only from the stages above it in this table.
//!
//! | Stage | Job |
//! |---|---|
//! | `reading` | Plain data: what the sources hand to the budget and the account |
//! | `counters` | The shared memory in which probes and the shim count calls, and the rank's clock |
//! | `binary` | Parses the ELF files that a process maps, and chooses the instructions to probe |
//! | `discover` | Finds the processes that map MPI, and tells which job each belongs to |
//! | `bpf` | The `bpf` system call, for the sources that load programs |
//! | `sample` | Source: samples of a thread's stack |
//! | `probe` | Source: eBPF uprobes |
//! | `shim` | Source: the PMPI library |
//! | `budget` | Decides which functions keep their probes, and how often to sample |
//! | `account` | Sums readings into totals. A rank's MPI time is summed in `account/mpi_time.rs` |
//! | `inspect` | Works out from outside what a stuck rank waits for |
//! | `service` | The observer's thread, which joins all of the above |
//!
//! The three sources import nothing from each other. `budget` and `account` are pure: they import
//! no source, make no system call and read no clock.

mod account;
mod binary;
mod bpf;
mod budget;
mod counters;
mod discover;
#[doc(hidden)]
pub mod fuzz;
mod inspect;
mod probe;
mod reading;
mod sample;
mod service;
pub mod shim;

pub use account::JobView;
pub use budget::Budget;
pub use counters::{RankClock, RankMonitor};
pub use discover::{
    DescendantReservation, Invitation, JOB_VARIABLE, MissingRanks, RUN_VARIABLE, Scope,
    reserve_descendants,
};
pub use inspect::RankList;
pub use reading::ParkingBudget;
pub use service::{
    HostCheck, HostDiagnosis, Observer, ObserverConfig, ObserverError, ObserverSnapshot, RankStage,
    RouteChoice, StageChange, check_priority, diagnose,
};

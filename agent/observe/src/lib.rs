//! Finds MPI ranks and accounts for their time.
//!
//! [`Observer`] is the way in. A process goes from `discovery` through `survey` to `probing`, or
//! arrives by itself through `shim`. Either way a `rank` reads its blocks into `account`s, and
//! `jobs` groups the results. `watcher` runs it all on one thread.

mod absence;
mod account;
mod api;
mod batch;
mod binary;
mod bpf;
mod clock;
mod communicators;
mod detail;
mod diagnosis;
mod discovery;
mod elf;
mod estimate;
#[doc(hidden)]
pub mod fuzz;
mod governor;
mod identity;
mod inspect;
mod jobs;
mod mapping;
mod memory;
mod observer;
mod ownership;
mod priority;
mod probing;
mod process;
mod quota;
mod rank;
mod readable;
mod remote;
mod sampler;
mod shim;
mod stacks;
mod statistics;
mod survey;
mod watch;
mod watcher;

pub use absence::Absence;
pub use api::{
    Budget, Config, Diagnosis, Finding, JobView, Notice, RouteChoice, Scope, Snapshot, Stage,
    StartError,
};
pub use batch::{batch_system_of, is_part_of};
pub use clock::RankClock;
pub use diagnosis::{check_priority, diagnose};
pub use identity::JOB_VARIABLE;
pub use inspect::Roster;
pub use observer::Observer;
pub use ownership::{Reservation, reserve_descendants};
pub use priority::become_punctual;
pub use watch::{Glimpse, Watch};

//! Freezes and thaws processes, by the cgroup v2 freezer, the v1 freezer, or `SIGSTOP`.
//!
//! A job is frozen in `freeze.rs`. The time slicer decides when, and `job_cgroups.rs` prepares the
//! cgroups beforehand.

mod choice;
mod freeze;
mod job_cgroups;
mod last_thaw;
mod self_test;
mod thaw_all;

pub use choice::FreezerChoice;
pub(crate) use choice::cgroup_version;
pub(crate) use freeze::Leaf;
pub use job_cgroups::FreezerError;
pub(crate) use job_cgroups::{Freezer, LAUNCH};
pub use self_test::{SelfTestResult, try_cpuset, try_freezer};
pub use thaw_all::{Frozen, thaw_all};

//! Placement: which nodes a job gets, and which host and cores each rank gets. Results are
//! deterministic, and the only I/O is in the functions that load a file.

mod allocate;
pub mod cost;
pub mod hostlist;
pub mod map;
mod occupancy;
mod profile;
mod recognise;
pub mod replay;
pub mod topology;
pub mod workload;

pub use allocate::{Algorithm, Allocator, LoggedJob, NodeAllocation, NodeRequest, Strategy};
pub use occupancy::{Load, NodeUse, Occupancy};
pub use profile::{CommClass, CommPattern, CommProfile, CommentError};
pub use recognise::Recogniser;
pub use topology::{NodeId, SwitchId, Topology};

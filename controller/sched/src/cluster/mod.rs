//! A cluster's controller as a pure state machine: its nodes, its queue, and the life of each job.
//!
//! The driver must keep to this order, which is why no job is lost or run twice:
//!
//! 1. Call [`set_time`](Cluster::set_time), and then pass in what has happened.
//! 2. Write the [`changes`](Cluster::changes) to disk. Only if that worked, call
//!    [`saved`](Cluster::saved), which releases the orders that depended on them, and
//!    [`schedule`](Cluster::schedule).
//! 3. Carry out the [`effects`](Cluster::effects).

mod backfill;
mod capacity;
mod commands;
mod connections;
mod driver;
mod external;
mod job;
mod lifecycle;
mod listing;
mod node;
mod sharing;
mod state;

pub use backfill::NodeChoice;
pub use capacity::MAX_SHARING;
pub use driver::TICK;
pub use job::{ClusterJob, JobPart};
pub use lockstep_model::WaitReason;
pub use node::{NodeIndex, NodeRecord};
pub use state::{Changes, Cluster, ClusterEffect, ClusterSettings, StoredState};

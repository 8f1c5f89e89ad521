//! The controller as a service, which `lockstep serve` runs.
//!
//! [`Cluster`](lockstep_sched::cluster::Cluster) makes every decision. One task, the [`service`], owns
//! it and the [`store`]. The tasks for [`agents`], users and [`metrics`] reach it over [`channels`].

mod agents;
mod channels;
mod metrics;
mod reports;
mod requests;
mod selection;
mod service;
mod startup;
mod store;

pub use selection::SelectionOptions;
pub use startup::{ADDRESS_FILE, ServerOptions, run};
pub use store::Retention;

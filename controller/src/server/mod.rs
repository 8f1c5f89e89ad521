//! The controller as a service, which `lockstep serve` runs.
//!
//! Every decision is the [`Cluster`]'s. One task, the [`service`], owns it and the [`store`]; the
//! tasks of [`agents`], of users' requests and of [`metrics`] reach it over one bounded channel.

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

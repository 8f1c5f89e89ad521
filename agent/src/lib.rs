//! Launches, observes and freezes the jobs of one machine.
//!
//! ```text
//!  controller ──orders──► supervisor ──plans, open leaves──► engine ──pulse──► guardian
//!             ◄──facts───     ▲                                ▲            (own process)
//!                             └────── notices ── observer ─────┘
//! ```
//!
//! The supervisor does what is slow, and the engine what must be punctual.

mod agent;
mod api;
mod cgroup;
pub mod freezer;
mod guardian;
pub mod keeper;
pub mod manuals;
pub mod metrics;
mod spawn;
mod sudo;
mod supervisor;
mod time_slicer;
mod uplink;

pub use agent::{Agent, AgentOptions, StartError};
pub use api::ApiServer;
pub use guardian::{GUARDIAN_ARGUMENT, guard};
pub use sudo::Caller;
pub use uplink::Uplink;

//! Launches, observes and freezes the jobs of one machine.
//!
//! ```text
//!  controller ──orders──► supervisor ──plans, open leaves──► engine ──pulse──► guardian
//!             ◄──facts───     ▲                                ▲            (own process)
//!                             └────── notices ── observer ─────┘
//! ```
//!
//! The supervisor does what is slow, and the engine what must be punctual.

mod activity;
mod agent;
mod child;
mod desk;
mod engine;
pub mod freezer;
mod guardian;
pub mod keeper;
mod launch;
pub mod manuals;
pub mod metrics;
mod questions;
mod rank_search;
mod sudo;
mod supervisor;
mod uplink;

pub use agent::{Agent, AgentOptions, StartError};
pub use desk::ApiServer;
pub use guardian::{GUARDIAN_ARGUMENT, guard};
pub use sudo::Caller;
pub use uplink::Uplink;

//! Launches, observes and freezes the jobs of one machine.
//!
//! ```text
//!  controller ──orders──► supervisor ──plans, leaves──► time slicer ──heartbeat──► guardian
//!             ◄──events──     ▲                              ▲                  (own process)
//!                             └─── rank stages ── observer ──┘
//! ```
//!
//! The supervisor does the slow work, so that the time slicer can freeze and thaw on time.

mod agent;
mod api;
mod cgroup;
pub mod freezer;
mod guardian;
pub mod keeper;
pub mod manuals;
pub mod metrics;
mod scavenging;
mod spawn;
mod sudo;
mod supervisor;
mod time_slicer;
mod uplink;

pub use agent::{Agent, AgentOptions, ClusterAgent, LocalAgent, StartError};
pub use api::ApiServer;
pub use guardian::{GUARDIAN_ARGUMENT, guard};
pub use scavenging::Scavenging;
pub use spawn::{LaunchError, SpawnRequest, explain as explain_launch};
pub use sudo::Caller;
pub use supervisor::local::{LocalEvent, LocalOrder};
pub use uplink::{Spool, Uplink};

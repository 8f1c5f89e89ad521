//! The keeper: one process for each job on each node, which lets the job outlive its agent.
//!
//! ```text
//!  agent ──orders──► keeper ──► enter ──exec──► the job's command, as its user
//!        ◄─status───   ▲  └───► enter ──exec──► a launcher's daemon, for another node's rsh agent
//!       rsh agent ─────┘ asks for a ticket to the job's keeper on another node
//! ```
//!
//! A keeper is the ancestor of all the job's processes, ends them when the job ends, and holds the
//! exit status until the controller has it on disk. It needs no daemon for any of this.
//!
//! The rsh agent is the program that `mpirun` runs in place of ssh to start its daemons.

mod confinement;
mod connection;
mod enter;
mod environment;
mod event;
mod files;
mod job_spec;
pub(crate) mod link;
mod main_loop;
mod messages;
mod rsh_agent;
mod rsh_frames;
mod rsh_server;

pub(crate) use confinement::Cgroups;
pub use enter::enter;
pub use environment::{ALLOCATION_VARIABLE, LAUNCH_COMMAND, RSH_AGENT_NAME, SCRATCH_VARIABLE};
pub use main_loop::keep;
pub use messages::{ENTER_ARGUMENT, KEEPER_ARGUMENT};
pub(crate) use messages::{KeeperOrder, KeeperStatus};
pub use rsh_agent::rsh_agent;

#[cfg(test)]
mod tests;

//! A pilot: a private Lockstep cluster inside one batch allocation.
//!
//! `start` turns a request and a site into a `script`, which is run here or given to `sbatch`. The
//! script ends in a `session`, which reads the `allocation` and starts the `daemons`: a controller,
//! and a `node` process on each node.

mod allocation;
mod child;
mod daemons;
mod deadline;
mod directory;
pub mod node;
mod own_program;
mod request;
mod sbatch;
mod script;
pub mod session;
mod spec;
mod start;

pub use own_program::{NODE_COMMAND, SESSION_COMMAND};
pub use request::BatchRequest;
pub use spec::PilotSpec;
pub use start::PilotStart;

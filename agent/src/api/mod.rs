//! What the users of this node can ask of its agent.

pub(crate) mod queries;
mod server;

pub use server::{ApiServer, RelayedRequest};

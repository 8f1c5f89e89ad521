//! The messages between Lockstep's programs. `docs/protocol.md` gives their order.

mod cluster;
mod connection;
mod queries;
mod requests;

pub use cluster::*;
pub use connection::*;
pub use queries::*;
pub use requests::*;

//! The messages between Lockstep's programs. `docs/protocol.md` gives their order.

mod cluster;
mod connection;
mod listing;
mod queries;
mod requests;
mod wait_reason;

pub use cluster::*;
pub use connection::*;
pub use listing::*;
pub use queries::*;
pub use requests::*;
pub use wait_reason::*;

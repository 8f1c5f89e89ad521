//! Transport between Lockstep's programs: framing, TLS and Unix sockets.

mod address;
pub mod frames;
mod handshakes;
mod key;
pub mod socket;

pub use address::with_port;
pub use handshakes::Handshakes;
pub use key::{Key, SecureStream};

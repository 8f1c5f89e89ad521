//! Transport between Lockstep's programs: framing, TLS and Unix sockets.

pub mod frames;
mod handshakes;
mod key;
pub mod socket;

pub use handshakes::Handshakes;
pub use key::{Key, SecureStream};

//! The controller's TCP address.

use std::net::{IpAddr, SocketAddr};

/// The controller's port, if an address has none.
const DEFAULT_PORT: u16 = 7464;

/// Adds the default port to a host name or IP address that has none.
pub fn with_port(address: &str) -> String {
    match address.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
        Err(_) if address.contains(':') && !address.ends_with(']') => address.into(),
        Err(_) => format!("{address}:{DEFAULT_PORT}"),
    }
}

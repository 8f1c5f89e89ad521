//! The protocol's version. Two programs talk only if their versions are equal.

use serde::Deserialize;

/// The version that this build speaks. Raise it with any change to a message.
pub const PROTOCOL: u32 = 2;

/// The fields of a connection's first message that are the same in every version. They are decoded
/// first, so that a peer of another version is told so, and not that its message is malformed.
#[derive(Clone, Debug, Deserialize)]
pub struct Preamble {
    /// The peer's version. Only version 1's `Hello` lacks this field.
    protocol: Option<u32>,
    /// The node's name, if the peer is an agent.
    pub name: Option<String>,
}

impl Preamble {
    /// Refuses a peer of another version.
    pub fn check(&self) -> Result<(), VersionMismatch> {
        match self.protocol.unwrap_or(1) {
            PROTOCOL => Ok(()),
            peer => Err(VersionMismatch { peer }),
        }
    }
}

/// A daemon's refusal of a peer that speaks another version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the daemon speaks protocol version {PROTOCOL}, not {peer}; upgrade the older side")]
pub struct VersionMismatch {
    /// The peer's version.
    pub peer: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(json: &str) -> Result<(), u32> {
        serde_json::from_str::<Preamble>(json).unwrap().check().map_err(|error| error.peer)
    }

    #[test]
    fn the_version_is_read_whatever_the_rest_of_the_message_is() {
        assert_eq!(check(&format!(r#"{{"protocol":{PROTOCOL},"request":"Nodes"}}"#)), Ok(()));
        assert_eq!(check(r#"{"protocol":99,"request":{"Novelty":[1]}}"#), Err(99));
        assert_eq!(check(r#"{"protocols":{"start":1,"end":1},"name":"n1"}"#), Err(1));
    }
}

//! What only the agents of a cluster say and hear. `docs/protocol.md` gives the order of it.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Answer, ClusterEvent, ClusterOrder, Hardware, JobId, Query, Request, Response, Time, User,
};

/// The versions of the protocol that this build speaks.
pub const PROTOCOLS: RangeInclusive<u32> = 2..=2;

/// The most cores of one node, and so the highest number of one.
const MAX_CORES: usize = 8192;

/// The newest version that both sides speak.
pub fn agree(theirs: &RangeInclusive<u32>) -> Result<u32, String> {
    let newest = *theirs.end().min(PROTOCOLS.end());
    (theirs.contains(&newest) && PROTOCOLS.contains(&newest)).then_some(newest).ok_or_else(|| {
        format!(
            "protocol versions {theirs:?} and {PROTOCOLS:?} do not meet; upgrade the older side"
        )
    })
}

/// An agent's first message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The versions that it speaks.
    pub protocols: RangeInclusive<u32>,
    /// Its release, for people.
    pub version: String,
    /// The node's name.
    pub name: String,
    /// Tells the same agent, come back, from another with its name.
    pub identity: String,
    /// What it offers.
    pub hardware: Hardware,
    /// The one user whose jobs it can run, unless it is root.
    pub only_user: Option<u32>,
}

impl Hello {
    /// Refuses what could not go into a host file, or would take memory without end.
    pub fn check(&self) -> Result<(), String> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let Self { name, hardware: Hardware { cores, .. }, .. } = self;
        let is_in_order = cores.is_sorted_by(|a, b| a.index < b.index);
        if !(1..=253).contains(&name.len()) || !name.bytes().all(is_plain) || name.starts_with('-')
        {
            Err(format!("{name:?} cannot name a node: use letters, digits, `.`, `_` and `-`"))
        } else if !is_in_order || cores.last().is_none_or(|last| last.index as usize >= MAX_CORES) {
            Err(format!("a node needs from 1 to {MAX_CORES} cores, in order"))
        } else {
            Ok(())
        }
    }
}

/// The answer: the version to speak, or why the agent is refused.
pub type Welcome = Result<u32, String>;

/// From an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AgentMessage {
    /// News of its jobs.
    Event(ClusterEvent),
    /// Asks for the controller's time.
    Ping {
        /// On the agent's clock.
        sent: Time,
        /// The most by which its idea of the controller's clock can be off.
        clock_error: Option<Duration>,
    },
    /// A request from a user of its node, with a number for the response.
    Request(u64, User, Box<Request>),
    /// The user behind that request has gone.
    Withdraw(u64),
    /// The answer to the question with this number.
    Answer(u64, Result<Answer, String>),
}

/// From the controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ControllerMessage {
    /// An order, with any times on the controller's clock.
    Order(ClusterOrder),
    /// The answer to a ping.
    Pong {
        /// As in the ping.
        sent: Time,
        /// When it arrived, on the controller's clock.
        received: Time,
    },
    /// The response to the request with this number.
    Response(u64, Box<Response>),
    /// A question about these jobs, which the asker may see, with a number for the answer.
    Query(u64, Vec<JobId>, Query),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_common_version_is_spoken() {
        assert_eq!(agree(&(1..=9)), Ok(*PROTOCOLS.end()));
        assert!(agree(&(8..=9)).is_err() && agree(&(0..=0)).is_err());
    }
}

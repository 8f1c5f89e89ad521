//! A type for each kind of id, and the making of names.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A job that Lockstep launched, or that a controller knows of. The first is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub u64);

impl JobId {
    /// In a node's plan, stands for jobs that run only on other nodes.
    pub const ELSEWHERE: Self = Self(0);
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A number that others cannot guess, from the kernel's generator.
pub fn random() -> u64 {
    getrandom::u64().expect("Linux has had getrandom(2) since 3.17")
}

/// A user's name, or else the id. It can wait long for a directory server.
pub fn user_name(uid: u32) -> String {
    let user = nix::unistd::User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| uid.to_string(), |user| user.name)
}

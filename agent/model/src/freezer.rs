//! The kinds of freezer.

use serde::Serialize;

/// A way to freeze.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FreezerKind {
    /// `cgroup.freeze`.
    V2,
    /// `freezer.state`.
    V1,
    /// `SIGSTOP` and `SIGCONT`, which need no privilege.
    Signal,
}

impl FreezerKind {
    /// Every kind, best first.
    pub const ALL: [Self; 3] = [Self::V2, Self::V1, Self::Signal];

    /// The name used in flags and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::V2 => "v2",
            Self::V1 => "v1",
            Self::Signal => "signal",
        }
    }
}

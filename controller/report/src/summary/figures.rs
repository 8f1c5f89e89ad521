//! Numbers and names, made short enough to take in at a glance.

use lockstep_text::figures;
pub use lockstep_text::figures::{bytes, list, percent, plural, ranges, seconds};
pub use lockstep_text::terminal::fit;

/// How far a figure can be trusted. A sum is as weak as its weakest part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    #[default]
    Exact,
    Estimate,
    LowerBound,
}

impl Trust {
    pub fn exact_if(exact: bool) -> Self {
        if exact { Self::Exact } else { Self::Estimate }
    }

    pub fn sign(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::Estimate => "~",
            Self::LowerBound => "≥",
        }
    }

    /// Puts its sign before a figure.
    pub fn mark(self, figure: String) -> String {
        match self {
            Self::Exact => figure,
            _ => format!("{}{}", self.sign(), figure.replace("<0.1", "0")),
        }
    }
}

/// Every digit of an exact count, while they fit; three of any other.
pub fn count(value: u64, trust: Trust) -> String {
    if trust == Trust::Exact { figures::count(value) } else { figures::rough_count(value) }
}

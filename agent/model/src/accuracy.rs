//! How far a figure can be trusted.

use serde::{Deserialize, Serialize};

/// How far a figure can be trusted, from best to worst. A sum has the `max` of its terms.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Accuracy {
    /// Every call was counted and timed.
    Exact,
    /// The figure is scaled up from the calls or the samples that were seen.
    Estimated,
    /// Some calls, ranks or time are missing, so the figure is a lower bound.
    #[default]
    Incomplete,
}

impl Accuracy {
    /// `Exact`, or else `Estimated`.
    pub const fn exact_if(is_exact: bool) -> Self {
        if is_exact { Self::Exact } else { Self::Estimated }
    }

    /// Whether the figure is neither an estimate nor a lower bound.
    pub fn is_exact(self) -> bool {
        self == Self::Exact
    }

    /// Whether nothing is missing from the figure, though it may be an estimate.
    pub fn is_complete(self) -> bool {
        self != Self::Incomplete
    }

    /// The accuracy of a share or a mean of such figures. A quotient of two lower bounds can be
    /// too high as well as too low, so it is an estimate.
    pub fn of_ratio(self) -> Self {
        self.min(Self::Estimated)
    }

    /// The sign that stands before such a figure wherever people read it.
    pub const fn sign(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::Estimated => "~",
            Self::Incomplete => "≥",
        }
    }

    /// Puts the sign before a formatted figure. A share of `<0.1%` becomes `~0%`, not `~<0.1%`.
    pub fn mark(self, figure: String) -> String {
        match self {
            Self::Exact => figure,
            _ => format!("{}{}", self.sign(), figure.replace("<0.1", "0")),
        }
    }
}

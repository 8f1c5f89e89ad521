//! What placement knows of a job: whether it communicates, and in which pattern.

use std::fmt;
use std::str::FromStr;

use lockstep_text::quote;
use serde::{Deserialize, Serialize};

/// Whether a job loads the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommClass {
    /// The job adds nothing to network contention.
    #[default]
    Compute,
    /// The job is communication-intensive: a *comm job*.
    Comm,
}

/// Which ranks talk to which, in which steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommPattern {
    /// Recursive halving with vector doubling: neighbours exchange the most.
    #[default]
    Rhvd,
    /// Recursive doubling, costed as a reduction tree.
    Rd,
    /// A binomial tree from rank 0.
    Binomial,
    /// Each rank sends to the next.
    Ring,
    /// The CMC-2D application: 70% binomial and 30% RD.
    Cmc2d,
}

impl CommPattern {
    /// Every pattern, in the order of their codes.
    pub const ALL: [Self; 5] = [Self::Rhvd, Self::Rd, Self::Binomial, Self::Ring, Self::Cmc2d];

    /// The pattern's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rhvd => "rhvd",
            Self::Rd => "rd",
            Self::Binomial => "binomial",
            Self::Ring => "ring",
            Self::Cmc2d => "cmc2d",
        }
    }

    /// The pattern's number in a job's Slurm comment, from 1 to 5.
    pub fn code(self) -> u8 {
        self as u8 + 1
    }
}

impl fmt::Display for CommPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A job's class and pattern. Its text form is that of the job's Slurm comment, such as `1:2`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommProfile {
    /// Whether the job loads the network.
    pub class: CommClass,
    /// The pattern by which the job's layout is costed.
    pub pattern: CommPattern,
}

/// A comment that is not a [`CommProfile`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} is not 0 (compute) or 1 (communication), with or without a pattern: \
     :1 rhvd, :2 rd, :3 binomial, :4 ring, :5 cmc2d",
    quote(.0)
)]
pub struct CommentError(String);

impl FromStr for CommProfile {
    type Err = CommentError;

    fn from_str(comment: &str) -> Result<Self, CommentError> {
        let (class, code) = comment.split_once(':').unwrap_or((comment, "1"));
        let pattern =
            CommPattern::ALL.into_iter().find(|pattern| pattern.code().to_string() == code);
        match (class, pattern) {
            ("0", Some(pattern)) => Ok(Self { class: CommClass::Compute, pattern }),
            ("1", Some(pattern)) => Ok(Self { class: CommClass::Comm, pattern }),
            _ => Err(CommentError(comment.to_owned())),
        }
    }
}

impl fmt::Display for CommProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", u8::from(self.class == CommClass::Comm), self.pattern.code())
    }
}

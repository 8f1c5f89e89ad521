//! The result of mapping for one rank.

use std::ops::Range;

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedRank {
    /// The index of the rank's host in the job's list.
    pub host: usize,
    /// The index of the rank's program in the job.
    pub program: usize,
    /// The rank's cores, as indices into its host's [`HostLayout`](super::HostLayout).
    /// `None` if it is unbound.
    pub cores: Option<Range<usize>>,
}

//! Limits on the size of a mapping.

/// The most ranks in a job.
pub const MOST_RANKS: u32 = 1 << 24;
/// The most cores on all hosts together, when binding or `ppr` has to go through each host's cores.
pub(super) const MOST_CORES_IN_ALL: usize = 1 << 24;

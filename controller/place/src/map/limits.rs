//! Limits on the size of a mapping.

/// The most ranks in a job.
pub const MAX_MAPPED_RANKS: u32 = 1 << 24;
/// The most cores on all hosts together, when binding or `ppr` has to go through each host's cores.
pub(super) const MAX_CORES_IN_ALL: usize = 1 << 24;

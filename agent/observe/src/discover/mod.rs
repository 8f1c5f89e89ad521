//! Finds the processes that map MPI, and tells which job each belongs to.

pub(crate) mod batch;
pub(crate) mod identity;
pub(crate) mod missing_ranks;
pub(crate) mod mmap_events;
pub(crate) mod ownership;
pub(crate) mod scan;

//! Samples the stacks of a rank's threads.

pub(crate) mod sampler;
pub(crate) mod tables;
pub(crate) mod unwinder;

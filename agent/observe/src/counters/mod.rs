//! The shared memory in which a rank's calls are counted, and the clock that times them.

pub(crate) mod clock;
pub(crate) mod memory;
pub(crate) mod monitor;

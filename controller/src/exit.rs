//! Exit codes that several commands share.

/// The exit code for a failure of Lockstep's own, as in `env` and `timeout`.
pub const OWN_FAILURE: u8 = 125;

//! Finds the instructions at which a call begins and ends, so that no return probe is needed.

pub(super) mod choose;
pub(super) mod decode;
pub(super) mod return_sites;
pub(super) mod text;

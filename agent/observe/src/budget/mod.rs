//! Decides what observing a rank may cost.

pub(crate) mod governor;
pub(crate) mod selection;

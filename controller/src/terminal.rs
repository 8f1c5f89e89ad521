//! See [`lockstep_text::terminal`].

pub use lockstep_text::terminal::{print, say};

pub use crate::exit::OWN_FAILURE;

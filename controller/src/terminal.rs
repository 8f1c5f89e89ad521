//! See [`lockstep_text::terminal`].

pub use lockstep_text::terminal::{print, say};

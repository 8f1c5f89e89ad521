//! Moved to `lockstep_text`.

pub mod figures;
pub use crate::text::*;

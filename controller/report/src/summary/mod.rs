//! Moved to `lockstep_text`.
#![allow(missing_docs, reason = "kept only until its users have moved")]

pub mod figures;

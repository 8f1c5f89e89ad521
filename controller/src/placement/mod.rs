//! What `lockstep topology`, `place` and `simulate` show: text, JSON and pictures.
//! The decisions themselves are made in `lockstep_place`.

pub mod explanation;
mod format;
mod outline;
pub mod overview;
mod picture;
pub mod plot;
pub mod simulation;

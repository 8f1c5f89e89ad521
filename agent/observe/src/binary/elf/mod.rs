//! Reads the files that ranks map: what they define and import, and where to put probes.
//!
//! Users control these files. They are read and never mapped, since a truncated mapping would kill
//! the agent, and every size in them is checked against a limit.

mod catalog;
mod code;
mod frames;
mod image;
mod landings;
mod library;
mod sites;
mod symbols;
#[cfg(all(test, target_arch = "x86_64"))]
pub(crate) mod tests;
mod text;

pub(crate) use catalog::Catalog;
pub(crate) use frames::{Entries, Frames};
pub(crate) use image::{Image, Section, open_regular};
pub(crate) use landings::landings;
pub(crate) use library::{Library, Plan};
pub(crate) use symbols::{Object, reachable_functions};

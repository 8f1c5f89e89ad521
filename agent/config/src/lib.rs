//! Site configuration: the one source of defaults for `lockstep` and `node-agent`.
//!
//! `files` finds documents, `json` parses them and keeps each value's line, `radical` translates
//! RADICAL-Pilot's layout, and serde reads the result into the structs of [`keys`]. A [`Catalog`]
//! has every site and variant, and a [`Choice`] among them gives [`Settings`]. [`parse`] makes those
//! the defaults of a command line, so most commands know only their flags.
//!
//! ```
//! use lockstep_config::{Catalog, Choice};
//!
//! let choice = Choice::default().site("slurm").variant("tuning=batch".parse()?);
//! let settings = Catalog::shipped().resolve(&choice)?;
//! assert_eq!(settings.tuning.timeslice_ms.get(), 1000);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bindings;
mod catalog;
mod check;
mod choice;
mod de;
mod endpoint;
mod error;
mod expand;
mod files;
mod flags;
mod json;
pub mod keys;
mod radical;
mod settings;
pub mod values;

pub use bindings::unbound_keys;
pub use catalog::Catalog;
pub use choice::{Choice, Group, Variant};
pub use endpoint::{FileSystem, JobManager, Lrms, Remote};
pub use error::{Error, Origin};
pub use expand::{Piece, expand, pieces};
pub use files::Document;
pub use flags::{choosing_flags, parse, parse_from};
pub use settings::{Setting, Settings};

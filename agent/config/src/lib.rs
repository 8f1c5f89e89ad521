//! Site configuration: the one source of defaults for `lockstep` and `node-agent`.
//!
//! `files` finds documents, `json` reads them, `radical` translates RADICAL-Pilot's, and `check`
//! holds them against the `schema`. A [`Catalog`] has every site and variant, and a [`Choice`] among
//! them gives [`Settings`]. [`parse`] makes those the defaults of a command line, so commands
//! themselves know only their flags.
//!
//! ```
//! use lockstep_config::{Catalog, Choice};
//!
//! let choice = Choice::default().site("slurm").variant("tuning=batch".parse()?);
//! let settings = Catalog::shipped().resolve(&choice)?;
//! assert_eq!(settings.number("tuning.timeslice_ms"), Some(1000));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod catalog;
mod check;
mod choice;
mod endpoint;
mod error;
mod expand;
mod files;
mod flags;
mod json;
mod radical;
mod schema;
mod settings;

pub use catalog::Catalog;
pub use choice::{Choice, Group, Variant};
pub use endpoint::{FileSystem, JobManager, Remote};
pub use error::{Error, Origin};
pub use expand::{Piece, expand, pieces};
pub use files::Document;
pub use flags::{choosing_flags, parse, parse_from, unbound_keys};
pub use settings::{Setting, Settings};

//! Where a value came from, and what was wrong with it.

use std::fmt;
use std::sync::Arc;

/// The source of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ValueOrigin {
    /// No document sets the value.
    BuiltIn,
    /// A line of a document.
    File {
        /// The document's name.
        name: Arc<str>,
        /// The line number, from 1.
        line: u32,
    },
    /// The flag or environment variable of this name.
    Caller(&'static str),
}

impl ValueOrigin {
    pub(crate) fn error(&self, cause: impl fmt::Display) -> ConfigError {
        ConfigError { place: self.to_string(), cause: cause.to_string() }
    }
}

impl fmt::Display for ValueOrigin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => out.write_str("built-in"),
            Self::File { name, line } => write!(out, "{name}:{line}"),
            Self::Caller(name) => out.write_str(name),
        }
    }
}

/// A mistake in the configuration.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    /// A file and line, a flag or a variable.
    pub place: String,
    /// What is wrong, and what would be right.
    pub cause: String,
}

/// Says that `name` is not among the `valid` names of a `kind` of thing.
pub(crate) fn unknown<'a>(kind: &str, name: &str, valid: impl Iterator<Item = &'a str>) -> String {
    match valid.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => format!("unknown {kind} {name:?}; there are none"),
        valid => format!("unknown {kind} {name:?}; valid: {valid}"),
    }
}

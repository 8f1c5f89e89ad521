//! A place in a program's code.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An instruction, named as far as its file allows. All the text is a user's.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    /// The base name of the program or library.
    pub object: String,
    /// The address as `addr2line` and `objdump` take it for that file.
    pub offset: u64,
    /// The function that holds it, if the file has symbols.
    pub function: Option<String>,
    /// The source file's base name, if the file has a line table.
    pub file: Option<String>,
    /// The line in that source file.
    pub line: Option<u32>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}"),
            _ => format!("{}+{:#x}", self.object, self.offset),
        };
        match &self.function {
            Some(function) => write!(f, "{function} ({place})"),
            None => f.write_str(&place),
        }
    }
}

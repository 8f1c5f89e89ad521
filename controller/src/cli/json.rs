//! The `--json` flag, which every command that prints a result has.

use std::io;

use lockstep_text::terminal;
use serde::Serialize;

/// A command changes the flag's help with `#[command(mut_arg("json", ...))]`.
#[derive(clap::Args, Clone, Copy)]
pub struct JsonFlag {
    /// Print the result as JSON
    #[arg(id = "json", long)]
    pub is_set: bool,
}

impl JsonFlag {
    /// Prints `document` as one line of JSON if the flag is set, and otherwise `text`.
    pub fn print(self, document: &impl Serialize, text: impl FnOnce() -> String) -> io::Result<()> {
        if self.is_set { terminal::print_json(document) } else { terminal::print(&text()) }
    }

    /// As [`Self::print`], with the JSON indented.
    pub fn print_indented(
        self,
        document: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> io::Result<()> {
        if self.is_set { terminal::print_json_indented(document) } else { terminal::print(&text()) }
    }
}

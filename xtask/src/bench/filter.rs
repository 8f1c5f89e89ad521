//! `--only`: which rows of the tables to measure.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct RowFilter {
    /// Run only the rows with this in their name, in accuracy, overhead, scale, scavenging, sharing and storm; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// The names that were asked about, for the error about a text that matches none.
    #[arg(skip)]
    names: RefCell<BTreeSet<String>>,
}

impl RowFilter {
    pub fn includes(&self, name: &str) -> bool {
        self.names.borrow_mut().insert(name.into());
        self.only.is_empty() || self.only.iter().any(|text| mentions(name, text))
    }

    /// Call after the sections have run. Fails if a text chose no row.
    pub fn check(&self) -> Result<()> {
        let names = Vec::from_iter(self.names.take());
        for text in &self.only {
            let is_known = names.iter().any(|name| mentions(name, text));
            ensure!(is_known, "no row has {text:?} in its name; there are: {}", names.join("; "));
        }
        Ok(())
    }
}

fn mentions(name: &str, text: &str) -> bool {
    name.to_lowercase().contains(&text.to_lowercase())
}

//! The ledger: a test program's own record of its MPI calls. `tests/programs/ledger.h` has the
//! format.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

/// The calls and measurements that one rank recorded.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// The calls, by the function's C name.
    pub calls: BTreeMap<String, LedgerEntry>,
    facts: BTreeMap<String, f64>,
}

/// A rank's calls of one function.
#[derive(Clone, Copy, Debug)]
pub struct LedgerEntry {
    /// The number of calls.
    pub count: u64,
    /// The bytes sent, for a function that sends any.
    pub bytes: Option<u64>,
}

impl Ledger {
    /// The calls of a function; 0 if it was not called.
    pub fn count(&self, function: &str) -> u64 {
        self.calls.get(function).map_or(0, |recorded| recorded.count)
    }

    /// The call counts by function, summed over ranks as the metrics are.
    pub fn counts(ledgers: &[Self]) -> BTreeMap<String, f64> {
        let mut counts = BTreeMap::<String, f64>::new();
        for (function, recorded) in ledgers.iter().flat_map(|ledger| &ledger.calls) {
            *counts.entry(function.clone()).or_default() += recorded.count as f64;
        }
        counts
    }

    /// A number that the rank measured or computed.
    pub fn fact(&self, name: &str) -> Result<f64> {
        self.facts.get(name).copied().with_context(|| format!("the rank noted no {name}"))
    }
}

impl FromStr for Ledger {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut ledger = Self::default();
        for line in text.lines() {
            match *line.split(' ').collect::<Vec<_>>() {
                ["call", function, count, bytes] => {
                    let recorded = LedgerEntry {
                        count: count.parse()?,
                        bytes: (bytes != "-").then(|| bytes.parse()).transpose()?,
                    };
                    ledger.calls.insert(function.into(), recorded);
                }
                ["fact", name, value] => {
                    ledger.facts.insert(name.into(), value.parse()?);
                }
                _ => bail!("a stray line: {line}"),
            }
        }
        ensure!(!text.is_empty(), "it is empty");
        Ok(ledger)
    }
}

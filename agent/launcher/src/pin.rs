//! Pins a rank to its CPUs, from inside the process that the launcher started for it.
//!
//! Lockstep does not let launchers bind ranks. Each launcher has its own rules, and all count from
//! the node's first core, so two launches on one node would be bound to the same cores.

use std::ops::Range;
use std::str::FromStr;

use lockstep_sys::affinity;

/// A rank did not get the CPUs that it was meant to have. It can still run, on others.
#[derive(Debug, thiserror::Error)]
#[error("rank {rank} should run on CPUs {wanted:?}, and has {actual:?}")]
pub struct NotPinned {
    rank: usize,
    wanted: Vec<usize>,
    actual: Vec<usize>,
}

/// Pins every thread of this process, and so all that it starts. No CPUs means no change.
pub fn pin_rank(rank: usize, cpus: &[usize]) -> Result<(), NotPinned> {
    if cpus.is_empty() {
        return Ok(());
    }
    // Errors show in the check below, which also catches a cpuset that narrowed the mask.
    let _ = affinity::set(0, cpus);
    let threads = procfs::process::Process::myself().and_then(|process| process.tasks());
    for thread in threads.into_iter().flatten().flatten() {
        let _ = affinity::set(thread.tid.cast_unsigned(), cpus);
    }
    let mut wanted = cpus.to_vec();
    wanted.sort_unstable();
    let actual = affinity::get(0).unwrap_or_default();
    if actual == wanted { Ok(()) } else { Err(NotPinned { rank, wanted, actual }) }
}

/// The cores of consecutive ranks, each as a range of indices into the job's cores on that rank's
/// node. It travels on the command line, which is all that a launcher carries to every node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoreTable(pub Vec<Range<usize>>);

impl CoreTable {
    /// The table as arguments of the form `FIRST+COUNT,...`. There is at least one, and each stays
    /// below the kernel's limit of 128 KiB.
    pub fn to_arguments(&self) -> Vec<String> {
        const RANKS_PER_ARGUMENT: usize = 8192;
        if self.0.is_empty() {
            return vec![UNBOUND.into()];
        }
        let entries: Vec<String> =
            self.0.iter().map(|cores| format!("{}+{}", cores.start, cores.len())).collect();
        entries.chunks(RANKS_PER_ARGUMENT).map(|chunk| chunk.join(",")).collect()
    }
}

/// The argument for an empty table.
const UNBOUND: &str = "any";

/// Parses one of the arguments from [`CoreTable::to_arguments`].
impl FromStr for CoreTable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |entry: &str| {
            let (first, count) = entry.split_once('+')?;
            let first: usize = first.parse().ok()?;
            Some(first..first.checked_add(count.parse().ok()?)?)
        };
        let entries = text.split(',').filter(|&entry| entry != UNBOUND);
        entries.map(range).collect::<Option<_>>().map(Self).ok_or("expected FIRST+COUNT,...")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_of_any_size_survives_the_command_line() {
        for ranks in [0, 1, 20_000] {
            let table = CoreTable((0..ranks).map(|rank| rank..rank + 2).collect());
            let arguments = table.to_arguments();
            assert!(!arguments.is_empty() && arguments.iter().all(|it| it.len() < 128 << 10));
            let parsed = arguments.iter().flat_map(|it| it.parse::<CoreTable>().unwrap().0);
            assert_eq!(CoreTable(parsed.collect()), table);
        }
    }
}

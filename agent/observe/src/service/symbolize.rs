//! Looks up the function and the source line of each call site.
//!
//! That can mean reading a large file's debug information, so it is done once for the whole job,
//! after its ranks have exited.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lockstep_model::{Location, RankTotals};

use crate::binary::Binary;
use crate::binary::mapping::{Inode, Mapping};

/// The most files that are held open for one job.
const MAX_FILES: usize = 64;
/// The most call sites, and the most ranks, that are recorded for one file.
const MAX_ENTRIES: usize = 1 << 14;

struct FileSites {
    binary: Arc<Binary>,
    pids: BTreeSet<u32>,
    offsets: BTreeSet<u64>,
}

/// A file, and the name by which it is mapped.
type MappedFileKey = (Inode, String);

/// The call sites of exited ranks, by file.
#[derive(Default)]
pub(crate) struct UnnamedSites(BTreeMap<MappedFileKey, FileSites>);

/// For each file, the ranks that mapped it and its sites by offset.
#[derive(Default)]
pub(crate) struct SiteNames(Vec<(BTreeSet<u32>, BTreeMap<u64, Location>)>);

impl UnnamedSites {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, mapping: &Mapping, binary: &Arc<Binary>, pid: u32, offset: u64) {
        let key = (mapping.file, mapping.name.clone());
        if self.0.len() >= MAX_FILES && !self.0.contains_key(&key) {
            return;
        }
        let sites = self.0.entry(key).or_insert_with(|| FileSites {
            binary: Arc::clone(binary),
            pids: BTreeSet::new(),
            offsets: BTreeSet::new(),
        });
        if sites.pids.len().max(sites.offsets.len()) < MAX_ENTRIES {
            sites.pids.insert(pid);
            sites.offsets.insert(offset);
        }
    }

    /// Reads the files' symbols and line tables, so it can block.
    pub fn symbolize(self) -> SiteNames {
        let read = |FileSites { binary, pids, offsets }| {
            let inside_call = |offset: &u64| offset.wrapping_add(binary.bias).wrapping_sub(1);
            let addresses: Vec<u64> = offsets.iter().map(inside_call).collect();
            (pids, offsets.into_iter().zip(binary.locate(&addresses)).collect())
        };
        SiteNames(self.0.into_values().map(read).collect())
    }
}

impl SiteNames {
    pub fn apply(&self, rank: &mut RankTotals) {
        for (_, locations) in self.0.iter().filter(|(pids, _)| pids.contains(&rank.pid)) {
            for site in &mut rank.call_sites {
                if let Some(location) = locations.get(&site.offset)
                    && site.object.as_ref() == Some(&location.object)
                {
                    site.caller.clone_from(&location.function);
                    site.file.clone_from(&location.file);
                    site.line = location.line;
                }
            }
        }
    }
}

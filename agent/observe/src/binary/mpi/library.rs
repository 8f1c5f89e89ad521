//! An MPI library: its ABI, its functions, and the probes that each needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use lockstep_abi::probe::{ProbeSite, Role};
use lockstep_abi::{Function, FunctionSet};
use parking_lot::Mutex;

use super::globals::MpiGlobals;
use crate::binary::elf::image::{FileVersion, Image};
use crate::binary::sites::choose::choose;
use crate::binary::sites::text::TextReader;

/// How to probe one function.
#[derive(Clone, Debug)]
pub(crate) struct ProbePlan {
    pub function: Function,
    /// The instructions to probe, each with its file offset.
    pub sites: Vec<(u64, ProbeSite)>,
    /// The address ranges of the function's code, to recognise it on a stack. The first is the
    /// function itself, and the rest is code that it jumps to.
    pub pieces: Vec<Range<u64>>,
    /// Whether the function can end in a tail call to another MPI function.
    pub forwards: bool,
    /// Whether the function usually ends in a jump that cannot be followed, so that its end can be
    /// seen only in its callers.
    pub needs_return_sites: bool,
    /// If `needs_return_sites`: the instructions that calls return to, each with its file and
    /// offset.
    pub return_sites: Vec<(Arc<File>, u64, ProbeSite)>,
}

impl ProbePlan {
    /// Marks the function's end by an instruction that it returns to, in place of its escapes.
    pub fn add_return_site(&mut self, return_site: (Arc<File>, u64, ProbeSite)) {
        self.sites.retain(|(_, site)| site.role != Role::Escape);
        for (_, site) in self.sites.iter_mut().filter(|(_, site)| site.role == Role::EntryAndEscape)
        {
            site.role = Role::Entry;
        }
        self.return_sites.push(return_site);
    }
}

#[derive(Debug)]
pub(crate) struct MpiLibrary {
    pub version: FileVersion,
    pub globals: MpiGlobals,
    /// Whether the file holds nothing but MPI, so that a call from its code is always nested in
    /// another MPI call.
    pub holds_only_mpi: bool,
    /// The address of each function in the file.
    pub starts: BTreeMap<Function, u64>,
    /// The plans made so far. `None` for a function that cannot be probed safely.
    plans: Mutex<BTreeMap<Function, Option<Arc<ProbePlan>>>>,
}

impl MpiLibrary {
    pub fn new(image: &Image, address: impl Fn(&str) -> Option<u64>) -> Self {
        let mut starts = BTreeMap::new();
        let mut taken = BTreeSet::new();
        for function in Function::all() {
            // Prefer the `PMPI_` name, which Fortran layers call. The `MPI_` name is nearly always
            // an alias of it.
            let start = address(&format!("P{function}")).or_else(|| address(&function.to_string()));
            starts
                .extend(start.filter(|&start| taken.insert(start)).map(|start| (function, start)));
        }
        Self {
            version: image.version,
            globals: MpiGlobals::find(image, &address),
            holds_only_mpi: !image.is_program
                && address("mpi_init_").is_none()
                && address("MPI_Init") == address("PMPI_Init"),
            starts,
            plans: Mutex::default(),
        }
    }

    pub fn functions(&self) -> FunctionSet {
        self.starts.keys().copied().collect()
    }

    /// The plans for these functions, leaving out any that cannot be probed safely.
    pub fn plan(&self, file: &File, functions: FunctionSet) -> io::Result<Vec<Arc<ProbePlan>>> {
        // A process can map another file in the library's place. A plan made from that file would
        // put probes in the middle of instructions, in every job that shares the library.
        if FileVersion::of(&file.metadata()?) != self.version {
            return Err(io::Error::other("it changed while it was read"));
        }
        let mut plans = self.plans.lock();
        let is_missing = |&(function, _): &(&Function, &u64)| {
            functions.contains(*function) && !plans.contains_key(function)
        };
        let missing: Vec<_> = self.starts.iter().filter(is_missing).collect();
        if !missing.is_empty() {
            let image = Image::parse(file)?;
            let text = TextReader::read(&image)?;
            for (&function, &start) in missing {
                plans.insert(function, self.plan_one(&text, function, start).map(Arc::new));
            }
        }
        Ok(functions.iter().filter_map(|function| plans.get(&function)?.clone()).collect())
    }

    fn plan_one(&self, text: &TextReader, function: Function, start: u64) -> Option<ProbePlan> {
        let choice = choose(text, start, function.signature().request != 0)?;
        let sites = choice
            .sites
            .iter()
            .map(|&(address, site)| Some((text.image.offset_of(address)?, site)));
        let is_reached = |other: &u64| {
            *other != start && choice.pieces.iter().any(|piece| piece.contains(other))
        };
        Some(ProbePlan {
            function,
            sites: sites.collect::<Option<_>>()?,
            forwards: self.starts.values().any(is_reached),
            needs_return_sites: choice.needs_return_sites && !function.kind().is_lifecycle(),
            return_sites: Vec::new(),
            pieces: choice.pieces,
        })
    }
}

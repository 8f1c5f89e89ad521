//! Takes the breakpoints of attached probes out of one process's code, and puts them back.
//!
//! Attaching and removing a probe takes the kernel a page copy in each process, and a lock that
//! blocks every `fork`. Writing its one instruction, as a debugger would, takes microseconds. So a
//! shed function keeps its links and loses only its breakpoints. When the kernel later removes a
//! probe and finds no breakpoint there, it leaves the page alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use lockstep_abi::FunctionSet;
use nix::unistd::setfsuid;

use crate::binary::ProbePlan;
use crate::binary::mapping::Mapping;
use crate::bpf;

const BREAKPOINT: &[u8] =
    if cfg!(target_arch = "aarch64") { &[0xa0, 0, 0x20, 0xd4] } else { &[0xcc] };
/// Linux 6.18 turns a probe on this instruction into a call, in several steps of its own.
const LONG_NOP: &[u8] = &[0x0f, 0x1f, 0x44, 0, 0];
/// Copying this much code takes less time than another system call.
const NEAR_BYTES: u64 = 2048;

/// The file's code from a probed instruction on.
pub(super) type SiteCode = [u8; 16];

/// What one link has placed in the MPI library.
pub(crate) struct LinkSites {
    /// The kernel's ids of the BPF links.
    pub(super) ids: Vec<u32>,
    /// By offset in the file.
    pub(super) code: BTreeMap<u64, SiteCode>,
}

/// The MPI library's code in one process.
pub(super) struct ProbedCode {
    /// `/proc/PID/mem`. It stays tied to the address space, whatever becomes of the process's id.
    memory: File,
    mapping: Mapping,
}

impl ProbedCode {
    pub fn open(pid: u32, mapping: Mapping) -> io::Result<Self> {
        // The sandboxed observer may not override a file's mode, but may act as the file's owner.
        let path = format!("/proc/{pid}/mem");
        let own = setfsuid(fs::metadata(&path)?.uid().into());
        let memory = File::options().read(true).write(true).open(path);
        setfsuid(own);
        Ok(Self { memory: memory?, mapping })
    }

    /// Restores the instructions at these offsets of the library. Returns whether it could do all.
    pub fn disarm(&self, sites: &[(u64, &SiteCode)]) -> bool {
        self.write(sites, |original| &original[..BREAKPOINT.len()]).len() == sites.len()
    }

    /// Returns the offsets that now have their `instruction`.
    fn write(&self, sites: &[(u64, &SiteCode)], instruction: fn(&SiteCode) -> &[u8]) -> Vec<u64> {
        let mut written = Vec::new();
        // A function's probes lie close together, so one read serves them all.
        for near in sites.chunk_by(|a, b| b.0.wrapping_sub(a.0) < NEAR_BYTES) {
            let (first, last) = (near[0].0, near[near.len() - 1].0);
            let Some((start, code)) = self.read(first, last) else { continue };
            for &(offset, original) in near {
                let (wanted, present) = (instruction(original), &code[(offset - first) as usize..]);
                let write = || self.memory.write_all_at(wanted, start + offset - first).is_ok();
                if is_switchable(present, original) && (present.starts_with(wanted) || write()) {
                    written.push(offset);
                }
            }
        }
        written
    }

    /// The address of the site at offset `first`, and the code from there to the end of `last`.
    fn read(&self, first: u64, last: u64) -> Option<(u64, Vec<u8>)> {
        let Mapping { addresses, offset, .. } = &self.mapping;
        let [start, end] =
            [first, last].map(|it| addresses.start.wrapping_add(it.wrapping_sub(*offset)));
        let mut code = vec![0; (last - first) as usize + size_of::<SiteCode>()];
        let is_read = addresses.contains(&start)
            && addresses.contains(&end)
            && self.memory.read_exact_at(&mut code, start).is_ok();
        is_read.then_some((start, code))
    }
}

/// The library may have been unloaded, so the code at a probe must still be its own.
fn is_switchable(present: &[u8], original: &SiteCode) -> bool {
    let mut pairs = present.chunks(BREAKPOINT.len()).zip(original.chunks(BREAKPOINT.len()));
    !original.starts_with(LONG_NOP)
        && pairs.all(|(present, original)| present == original || present == BREAKPOINT)
}

/// Keeps track of which breakpoints are out of one process.
pub(crate) struct BreakpointSwitch {
    code: Option<Arc<ProbedCode>>,
    /// The offsets whose breakpoints have been taken out, and the functions that they belong to.
    removed: BTreeSet<u64>,
    out: FunctionSet,
    /// The functions of the latest [`set`](Self::set) that left nothing to do.
    settled: Option<FunctionSet>,
    /// Whether the kernel may have put some of `removed` back.
    is_stale: bool,
    has_failed: bool,
}

impl BreakpointSwitch {
    pub(super) fn new(code: Option<Arc<ProbedCode>>) -> Self {
        let (removed, out, settled, is_stale) = Default::default();
        Self { has_failed: code.is_none(), code, removed, out, settled, is_stale }
    }

    /// False where the process's code cannot be written. Probes must then be removed instead.
    pub fn works(&self) -> bool {
        !self.has_failed
    }

    /// The functions that lack some of their breakpoints.
    pub fn out(&self) -> FunctionSet {
        self.out
    }

    /// Call when links have changed. Attaching a probe puts its breakpoint back.
    pub fn invalidate(&mut self) {
        (self.settled, self.is_stale) = (None, true);
    }

    /// Takes out the breakpoints of the `shed` functions, and puts back all others. `plans` are
    /// those of all probed functions, since functions can share code.
    pub fn set<'a>(
        &mut self,
        shed: FunctionSet,
        plans: impl Iterator<Item = &'a ProbePlan> + Clone,
        links: impl Iterator<Item = &'a LinkSites> + Clone,
    ) {
        let Some(code) = self.code.as_ref().filter(|_| self.settled != Some(shed)) else { return };
        let offsets = |plan: &'a ProbePlan| plan.sites.iter().map(|&(offset, _)| offset);
        let (hot, cold): (Vec<_>, Vec<_>) =
            plans.clone().partition(|it| shed.contains(it.function));
        let mut unwanted: BTreeSet<u64> = hot.into_iter().flat_map(offsets).collect();
        for offset in cold.into_iter().flat_map(offsets) {
            unwanted.remove(&offset);
        }
        let is_stale = std::mem::take(&mut self.is_stale);
        let linked = |&at: &u64| Some((at, links.clone().find_map(|link| link.code.get(&at))?));
        let mut due: Vec<_> = unwanted.iter().filter_map(linked).collect();
        due.retain(|&(offset, _)| self.removed.insert(offset) || is_stale);
        self.has_failed |= !code.disarm(&due);
        for link in links {
            let due = self.removed.difference(&unwanted).filter(|it| link.code.contains_key(it));
            let due: Vec<u64> = due.copied().collect();
            for offset in arm(code, link, due) {
                self.removed.remove(&offset);
            }
        }
        let lacks_one = |plan: &&'a ProbePlan| offsets(plan).any(|it| self.removed.contains(&it));
        self.out = plans.filter(lacks_one).map(|plan| plan.function).collect();
        self.settled = self.removed.is_subset(&unwanted).then_some(shed);
    }
}

/// Puts breakpoints of one link back, and returns the offsets that now have theirs.
///
/// A breakpoint with no probe would kill the process. So the link is held open meanwhile: if it is
/// closed afterwards, by anyone, the kernel takes the breakpoints out.
fn arm(code: &ProbedCode, link: &LinkSites, offsets: Vec<u64>) -> Vec<u64> {
    if offsets.is_empty() {
        return offsets;
    }
    let held: io::Result<Vec<_>> = link.ids.iter().map(|&id| bpf::open_link(id)).collect();
    let sites: Vec<_> = offsets.into_iter().map(|at| (at, &link.code[&at])).collect();
    if held.is_ok() { code.write(&sites, |_| BREAKPOINT) } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use lockstep_abi::Function;
    use lockstep_abi::probe::{FrameRule, ProbeSite, Role};

    use super::*;

    const ORIGINAL: SiteCode = [7; 16];

    /// Code that is all `around`, with breakpoints at these offsets.
    fn code(around: u8, offsets: &[u64]) -> Arc<ProbedCode> {
        let memory = tempfile::tempfile().unwrap();
        memory.write_all_at(&[around; 4096], 0).unwrap();
        for &offset in offsets {
            memory.write_all_at(BREAKPOINT, offset).unwrap();
        }
        let mapping = Mapping { addresses: 0..4096, ..Mapping::whole(&memory).unwrap() };
        Arc::new(ProbedCode { memory, mapping })
    }

    fn breakpoints(code: &ProbedCode) -> Vec<u64> {
        let mut bytes = [0; 4096];
        code.memory.read_exact_at(&mut bytes, 0).unwrap();
        (0..).zip(bytes).filter(|&(_, byte)| byte == BREAKPOINT[0]).map(|(at, _)| at).collect()
    }

    fn plan(stem: &str, offsets: &[u64]) -> ProbePlan {
        let frame = FrameRule { from_frame_pointer: false, offset: 1 };
        let site = ProbeSite { role: Role::Exit, frame, condition: None, stepped: false };
        ProbePlan {
            function: Function::from_stem(stem).unwrap(),
            sites: offsets.iter().map(|&offset| (offset, site)).collect(),
            pieces: Vec::new(),
            forwards: false,
            needs_return_sites: false,
            return_sites: Vec::new(),
        }
    }

    /// Sheds `MPI_Send`, which shares an exit with `MPI_Recv`, and then wants it back. Returns the
    /// breakpoints after each step.
    fn shed_and_restore(
        code: &Arc<ProbedCode>,
        ids: Vec<u32>,
    ) -> ([Vec<u64>; 2], BreakpointSwitch) {
        let plans = [plan("Send", &[100, 104]), plan("Recv", &[200, 104])];
        let links = [LinkSites { ids, code: [100, 104, 200].map(|it| (it, ORIGINAL)).into() }];
        let mut switch = BreakpointSwitch::new(Some(Arc::clone(code)));
        let steps =
            [[plans[0].function].into_iter().collect(), FunctionSet::default()].map(|shed| {
                switch.set(shed, plans.iter(), links.iter());
                breakpoints(code)
            });
        (steps, switch)
    }

    #[test]
    fn a_shed_function_loses_only_its_own_breakpoints_and_gets_them_back() {
        let (steps, switch) = shed_and_restore(&code(7, &[100, 104, 200]), Vec::new());
        assert_eq!(steps, [vec![104, 200], vec![100, 104, 200]]);
        assert!(switch.works() && switch.out().is_empty());
    }

    #[test]
    fn no_breakpoint_is_written_for_a_link_that_has_gone() {
        let (steps, switch) = shed_and_restore(&code(7, &[100, 104, 200]), vec![u32::MAX]);
        assert_eq!(steps, [[104, 200], [104, 200]]);
        assert!(switch.out().iter().map(Function::stem).eq(["Send"]));
    }

    #[test]
    fn code_that_is_not_the_librarys_is_left_alone() {
        let (steps, switch) = shed_and_restore(&code(9, &[100]), Vec::new());
        assert_eq!(steps, [[100], [100]]);
        assert!(!switch.works());
    }
}

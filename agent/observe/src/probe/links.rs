//! Attaches uprobes to one process, and changes which functions they cover.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use lockstep_abi::FunctionSet;
use lockstep_abi::probe::{Cookie, Role};
use lockstep_sys::perf;
use perf_event_open_sys::bindings::perf_event_attr;

use super::slots::RankLease;
use super::syscall;
use crate::binary::ProbePlan;

/// The smallest page size of any supported machine.
const PAGE_BYTES: u64 = 4096;

/// How probes are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKind {
    /// Any number of probes in one link.
    Multi,
    /// A perf event for each probe. Removing one takes tens of milliseconds.
    Classic,
}

/// The loaded probe program, which links attach to processes.
pub(crate) struct Linker {
    pub kind: LinkKind,
    program: OwnedFd,
    open: AtomicUsize,
}

/// The process to probe, with its MPI library's file and its slot.
pub(crate) struct LinkTarget {
    pub pid: u32,
    pub file: File,
    pub lease: Arc<RankLease>,
    generation: AtomicU8,
}

impl LinkTarget {
    pub fn new(pid: u32, file: File, lease: Arc<RankLease>) -> Self {
        Self { pid, file, lease, generation: AtomicU8::new(0) }
    }
}

/// A set of probes that are attached and removed together. Dropping the link removes them, and can
/// block for milliseconds.
pub(crate) struct ProbeLink {
    pub functions: FunctionSet,
    descriptors: Vec<OwnedFd>,
    linker: Arc<Linker>,
    _lease: Arc<RankLease>,
}

impl Drop for ProbeLink {
    fn drop(&mut self) {
        self.linker.open.fetch_sub(self.descriptors.len(), Relaxed);
    }
}

impl Linker {
    pub(super) fn new(kind: LinkKind, program: OwnedFd) -> Arc<Self> {
        Arc::new(Self { kind, program, open: AtomicUsize::new(0) })
    }

    pub fn open_links(&self) -> usize {
        self.open.load(Relaxed)
    }

    pub(super) fn program_id(&self) -> Option<u32> {
        let info =
            fs::read_to_string(format!("/proc/self/fdinfo/{}", self.program.as_raw_fd())).ok()?;
        info.lines().find_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok())
    }

    /// Makes `links` cover the planned functions and no others. Returns the links to drop.
    ///
    /// Probes cannot be removed from a link, so the whole link is replaced. The new link is
    /// attached first, so that no call of the remaining functions is missed.
    pub fn relink(
        self: &Arc<Self>,
        target: &LinkTarget,
        links: &mut Vec<ProbeLink>,
        plans: &[Arc<ProbePlan>],
    ) -> io::Result<Vec<ProbeLink>> {
        let wanted: FunctionSet = plans.iter().map(|plan| plan.function).collect();
        let stays = |link: &ProbeLink| (link.functions - wanted).is_empty();
        let covered = links
            .iter()
            .filter(|link| stays(link))
            .fold(FunctionSet::default(), |all, link| all | link.functions);
        let missing: Vec<&ProbePlan> = plans
            .iter()
            .filter(|plan| !covered.contains(plan.function))
            .map(|plan| &**plan)
            .collect();
        let group = if self.kind == LinkKind::Multi { usize::MAX } else { 1 };
        for plans in missing.chunks(group) {
            links.push(self.attach(target, plans)?);
        }
        Ok(links.extract_if(.., |link| !stays(link)).collect())
    }

    pub(super) fn attach(
        self: &Arc<Self>,
        target: &LinkTarget,
        plans: &[&ProbePlan],
    ) -> io::Result<ProbeLink> {
        let generation = target.generation.fetch_add(1, Relaxed);
        let (mut sites, mut pages) = (Vec::new(), BTreeSet::new());
        for plan in plans {
            let own = plan.sites.iter().map(|&(offset, site)| (&target.file, offset, site));
            for (file, offset, site) in own.chain(
                plan.return_sites.iter().map(|(file, offset, site)| (&**file, *offset, *site)),
            ) {
                // Read each probed page into the page cache first. If a dead file server stalled
                // the attach inside the kernel, we would hold locks that every other user of
                // uprobes needs.
                if pages.insert((file.as_raw_fd(), offset / PAGE_BYTES)) {
                    file.read_exact_at(&mut [0], offset)?;
                }
                let cookie =
                    Cookie::new(target.lease.index, generation, plan.function, plan.forwards, site);
                let order = (file.as_raw_fd() == target.file.as_raw_fd(), file.as_raw_fd());
                sites.push((order, site.role == Role::Entry, offset, cookie.0));
            }
        }
        // The kernel places probes one by one. With the exits placed first, every call that is seen
        // to begin is also seen to end.
        sites.sort_unstable();
        let mut descriptors = Vec::new();
        for sites in sites.chunk_by(|a, b| a.0 == b.0) {
            let ((_, file), ..) = sites[0];
            // Attach through the descriptor: it names the file that the process maps, even if
            // another file has since taken its path.
            let path = CString::new(format!("/proc/self/fd/{file}"))?;
            let probes: Vec<(u64, u64)> =
                sites.iter().map(|&(.., offset, cookie)| (offset, cookie)).collect();
            descriptors.extend(self.attach_in_file(&path, target.pid, &probes)?);
        }
        self.open.fetch_add(descriptors.len(), Relaxed);
        Ok(ProbeLink {
            functions: plans.iter().map(|plan| plan.function).collect(),
            descriptors,
            linker: Arc::clone(self),
            _lease: Arc::clone(&target.lease),
        })
    }

    fn attach_in_file(
        &self,
        path: &CStr,
        pid: u32,
        probes: &[(u64, u64)],
    ) -> io::Result<Vec<OwnedFd>> {
        let program = self.program.as_fd();
        let attach_one = |&(offset, cookie): &(u64, u64)| {
            syscall::attach_to_event(program, open_uprobe(path, offset, pid)?.as_fd(), cookie)
        };
        match self.kind {
            LinkKind::Multi => Ok(vec![syscall::attach_many(program, path, pid, probes)?]),
            LinkKind::Classic => probes.iter().map(attach_one).collect(),
        }
    }
}

fn open_uprobe(path: &CStr, offset: u64, pid: u32) -> io::Result<OwnedFd> {
    let source = fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    let mut attributes = perf_event_attr {
        type_: source.trim().parse().map_err(io::Error::other)?,
        ..Default::default()
    };
    attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.probe_offset = offset;
    perf::open(attributes, perf::PerfTarget::Thread(pid))
}

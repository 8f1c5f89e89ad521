//! Attaches uprobes to one process or to all that map a library, and removes them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, thread};

use lockstep_abi::FunctionSet;
use lockstep_abi::probe::{Cookie, Role};
use lockstep_sys::clock::thread_cpu_ns;
use lockstep_sys::perf;
use parking_lot::Mutex;
use perf_event_open_sys::bindings::perf_event_attr;

use super::breakpoints::{LinkSites, ProbedCode, SiteCode};
use super::slots::RankLease;
use super::watchdog::{LinkTicket, LinkWatchdog};
use crate::binary::ProbePlan;
use crate::bpf;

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
    watchdog: Arc<LinkWatchdog>,
    /// How often the watchdog has removed the links.
    strikes: AtomicU64,
    /// How many descriptors hold probes, and how many of them wait in [`ProbeLink::close_lazily`].
    open: AtomicUsize,
    departing: AtomicUsize,
    /// How many threads are attaching probes.
    attaching: AtomicUsize,
    lazy_closer: Mutex<()>,
}

/// An MPI library's file, and the processes in which to probe it.
pub(crate) struct LinkTarget {
    file: Arc<File>,
    /// One process with its slot, or else every process that maps the file.
    rank: Option<(u32, Arc<RankLease>)>,
    /// Set where removing a probe is slow.
    code: Option<Arc<ProbedCode>>,
    generation: AtomicU8,
    /// The CPU time of the work that has been [`charged`](Self::charged), such as attaching.
    cpu_ns: AtomicU64,
}

impl LinkTarget {
    pub(super) fn new(
        file: Arc<File>,
        rank: Option<(u32, Arc<RankLease>)>,
        code: Option<Arc<ProbedCode>>,
    ) -> Arc<Self> {
        Arc::new(Self { file, rank, code, generation: AtomicU8::new(0), cpu_ns: AtomicU64::new(0) })
    }

    pub fn cpu_ns(&self) -> u64 {
        self.cpu_ns.load(Relaxed)
    }

    pub fn charged<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = thread_cpu_ns();
        let result = work();
        self.cpu_ns.fetch_add(thread_cpu_ns() - before, Relaxed);
        result
    }

    /// A rank's own links and the shared ones can overlap, so each kind has half of the numbers.
    fn next_generation(&self) -> u8 {
        let half = Cookie::GENERATIONS / 2;
        self.generation.fetch_add(1, Relaxed) % half + half * u8::from(self.rank.is_none())
    }
}

/// A set of probes that are attached and removed together. Dropping the link removes them, and can
/// block for milliseconds.
pub(crate) struct ProbeLink {
    functions: FunctionSet,
    /// The probes in the library, and whether there are others in its callers.
    pub(super) sites: Arc<LinkSites>,
    has_return_sites: bool,
    /// The descriptors, unless the watchdog holds them. It does for all links but those of
    /// `MPI_Init` and `MPI_Finalize`, which cost nothing.
    descriptors: Vec<OwnedFd>,
    /// The ticket for them, and the watchdog's strikes at the time.
    held: Option<(LinkTicket, u64)>,
    count: usize,
    /// Whether the breakpoints have been taken out ahead of the kernel.
    pub is_disarmed: bool,
    linker: Arc<Linker>,
    target: Arc<LinkTarget>,
}

impl ProbeLink {
    /// The functions that the link covers. None if the watchdog may have removed it.
    pub(super) fn functions(&self) -> FunctionSet {
        let is_void =
            self.held.is_some_and(|(_, strikes)| strikes != self.linker.strikes.load(Relaxed));
        if is_void { FunctionSet::default() } else { self.functions }
    }

    pub fn is_classic(&self) -> bool {
        self.linker.kind == LinkKind::Classic
    }

    fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        match self.held.take() {
            Some((ticket, _)) => self.linker.watchdog.take(ticket),
            None => std::mem::take(&mut self.descriptors),
        }
    }

    /// Removes classic probes that nothing hits any more. The kernel removes them under the lock
    /// that attaching needs, so this gives way to any thread that is attaching.
    pub fn close_lazily(links: Vec<Self>) {
        let Some(linker) = links.first().map(|link| Arc::clone(&link.linker)) else { return };
        let count = links.iter().map(|link| link.count).sum();
        linker.departing.fetch_add(count, Relaxed);
        let _turn = linker.lazy_closer.lock();
        for mut link in links {
            for descriptor in link.take_descriptors() {
                while linker.attaching.load(Relaxed) > 0 {
                    thread::sleep(Duration::from_millis(20));
                }
                drop(descriptor);
            }
            linker.departing.fetch_sub(link.count, Relaxed);
        }
    }

    /// Takes the breakpoints out now, where the kernel would be slow to. Those of the `kept` links
    /// stay, since functions can share code.
    fn disarm(&mut self, kept: &[Self]) {
        let Some(code) = &self.target.code else { return };
        let is_own = |offset| !kept.iter().any(|link| link.sites.code.contains_key(offset));
        let own = self.sites.code.iter().filter(|(offset, _)| is_own(offset));
        let own: Vec<_> = own.map(|(&offset, original)| (offset, original)).collect();
        self.is_disarmed = code.disarm(&own) && !self.has_return_sites;
    }
}

impl Drop for ProbeLink {
    fn drop(&mut self) {
        Arc::clone(&self.target).charged(|| drop(self.take_descriptors()));
        self.linker.open.fetch_sub(self.count, Relaxed);
    }
}

impl Linker {
    pub(super) fn new(kind: LinkKind, program: OwnedFd, watchdog: Arc<LinkWatchdog>) -> Arc<Self> {
        let (strikes, open, departing, attaching, lazy_closer) = Default::default();
        Arc::new(Self { kind, program, watchdog, strikes, open, departing, attaching, lazy_closer })
    }

    pub fn open_links(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// How many of the [`open_links`](Self::open_links) only wait to be removed.
    pub fn departing_links(&self) -> usize {
        self.departing.load(Relaxed)
    }

    /// Whether the watchdog has removed links since the last call. All that it held are then void.
    pub fn take_strike(&self) -> bool {
        let has_struck = self.watchdog.has_struck();
        self.strikes.fetch_add(has_struck.into(), Relaxed);
        has_struck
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
    pub(super) fn relink(
        self: &Arc<Self>,
        target: &Arc<LinkTarget>,
        links: &mut Vec<ProbeLink>,
        plans: &[Arc<ProbePlan>],
    ) -> io::Result<Vec<ProbeLink>> {
        let wanted: FunctionSet = plans.iter().map(|plan| plan.function).collect();
        let stays = |link: &ProbeLink| {
            !link.functions().is_empty() && (link.functions() - wanted).is_empty()
        };
        let covered = links
            .iter()
            .filter(|link| stays(link))
            .fold(FunctionSet::default(), |all, link| all | link.functions);
        let missing = plans.iter().filter(|plan| !covered.contains(plan.function)).map(|it| &**it);
        let (lifecycle, calls): (Vec<_>, Vec<_>) =
            missing.partition(|plan| plan.function.kind().is_lifecycle());
        let group = if self.kind == LinkKind::Multi { usize::MAX } else { 1 };
        self.attaching.fetch_add(1, Relaxed);
        let attached = target.charged(|| {
            for plans in lifecycle.chunks(group).chain(calls.chunks(group)) {
                links.push(self.attach(target, plans)?);
            }
            io::Result::Ok(())
        });
        self.attaching.fetch_sub(1, Relaxed);
        attached?;
        let mut stale: Vec<_> = links.extract_if(.., |link| !stays(link)).collect();
        for link in &mut stale {
            link.disarm(links);
        }
        Ok(stale)
    }

    pub(super) fn attach(
        self: &Arc<Self>,
        target: &Arc<LinkTarget>,
        plans: &[&ProbePlan],
    ) -> io::Result<ProbeLink> {
        let generation = target.next_generation();
        // To the kernel, a process id of 0 means every process.
        let (pid, index) =
            target.rank.as_ref().map_or((0, Cookie::ANY_RANK), |(pid, lease)| (*pid, lease.index));
        let (mut sites, mut code) = (Vec::new(), BTreeMap::new());
        for plan in plans {
            let own = plan.sites.iter().map(|&(offset, site)| (&*target.file, offset, site));
            for (file, offset, site) in own.chain(
                plan.return_sites.iter().map(|(file, offset, site)| (&**file, *offset, *site)),
            ) {
                // Read each probed page into the page cache first. If a dead file server stalled
                // the attach inside the kernel, we would hold locks that every other user of
                // uprobes needs.
                let mut original = SiteCode::default();
                file.read_exact_at(&mut original, offset)?;
                let is_in_library = file.as_raw_fd() == target.file.as_raw_fd();
                code.extend(is_in_library.then_some((offset, original)));
                let cookie = Cookie::new(index, generation, plan.function, plan.forwards, site);
                let order = (is_in_library, file.as_raw_fd());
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
            descriptors.extend(self.attach_in_file(&path, pid, &probes)?);
        }
        let ids = descriptors.iter().map(|it| bpf::link_id(it.as_fd()));
        let sites = Arc::new(LinkSites { ids: ids.collect::<io::Result<_>>()?, code });
        let count = descriptors.len();
        self.open.fetch_add(count, Relaxed);
        let strikes = self.strikes.load(Relaxed);
        let is_watched = !plans.iter().all(|plan| plan.function.kind().is_lifecycle());
        let held = if is_watched { self.watchdog.hold(descriptors) } else { Err(descriptors) };
        Ok(ProbeLink {
            functions: plans.iter().map(|plan| plan.function).collect(),
            sites,
            has_return_sites: plans.iter().any(|plan| !plan.return_sites.is_empty()),
            held: held.as_ref().ok().map(|&ticket| (ticket, strikes)),
            descriptors: held.err().unwrap_or_default(),
            count,
            is_disarmed: false,
            linker: Arc::clone(self),
            target: Arc::clone(target),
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
            bpf::attach_to_event(program, open_uprobe(path, offset, pid)?.as_fd(), cookie)
        };
        match self.kind {
            LinkKind::Multi => Ok(vec![bpf::attach_many(program, path, pid, probes)?]),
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

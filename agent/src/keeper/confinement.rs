//! The cgroups that hold a job to its cores and its memory.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use lockstep_sys::process::Pidfd;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, CgroupHierarchy, CgroupVersion, members, remove_tree, thaw_children};
use crate::freezer::LAUNCH;

/// The child cgroup to which the parent's own processes are moved. A v2 cgroup that has processes
/// cannot enable controllers for its children.
const DAEMON: &str = "daemon";

type VersionedCgroup = (CgroupVersion, Cgroup);

/// A job's cgroups, or their parents. With cgroup v2, all three are the same directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Cgroups {
    pub(crate) freezer: Option<VersionedCgroup>,
    cpuset: Option<VersionedCgroup>,
    memory: Option<VersionedCgroup>,
}

impl Cgroups {
    /// Finds where jobs' cgroups can be made. Call this before starting any other process.
    pub(crate) fn find_parents(given: Option<&Path>) -> Self {
        let complain = |error: &io::Error| tracing::warn!("not using --cgroup: {error}");
        let given = given.and_then(|path| take_over(path).inspect_err(complain).ok());
        let unified = given.or_else(|| delegated().ok()).map(|parent| (CgroupVersion::V2, parent));
        let find = |controller| {
            let legacy = || {
                Cgroup::own(CgroupHierarchy::Legacy(controller))
                    .ok()
                    .map(|it| (CgroupVersion::V1, it))
            };
            let is_writable = |(_, parent): &VersionedCgroup| parent.open("cgroup.procs").is_ok();
            unified.clone().or_else(legacy).filter(is_writable)
        };
        Self { freezer: None, cpuset: find("cpuset"), memory: find("memory") }
    }

    /// Adds the parent cgroup in the hierarchy of the freezer that the agent uses.
    pub(crate) fn with_freezer(self, version: Option<CgroupVersion>) -> Self {
        let shared = self.cpuset.clone().filter(|_| version == Some(CgroupVersion::V2));
        let own = || Some((version?, Cgroup::own(version?.hierarchy()).ok()?));
        Self { freezer: shared.filter(|(it, _)| *it == CgroupVersion::V2).or_else(own), ..self }
    }

    /// A warning for each missing controller, which says what is done without it.
    pub(crate) fn fallbacks(&self) -> impl Iterator<Item = String> {
        [
            (&self.cpuset, "no cpuset cgroup: jobs are kept to their cores only by affinity"),
            (&self.memory, "no memory cgroup: jobs' memory is checked only once a second"),
        ]
        .into_iter()
        .filter(|(place, _)| place.is_none())
        .map(|(_, text)| text.into())
    }

    /// The paths of one job's cgroups below these parents. Nothing is created yet.
    pub(crate) fn of_job(&self, name: &str, limits_memory: bool) -> Self {
        let child =
            |place: &Option<VersionedCgroup>| place.as_ref().map(|(v, it)| (*v, it.child(name)));
        let memory = child(&self.memory).filter(|_| limits_memory);
        Self { freezer: child(&self.freezer), cpuset: child(&self.cpuset), memory }
    }

    pub(super) fn limits_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub(super) fn create(&self, cpus: &[usize], memory_bytes: Option<u64>) -> io::Result<()> {
        if let Some((_, job)) = &self.freezer {
            job.create()?;
            job.child(LAUNCH).create()?;
        }
        if let Some((version, job)) = &self.cpuset {
            job.create()?;
            if *version == CgroupVersion::V1 {
                job.write("cpuset.mems", &job.parent().read("cpuset.mems")?)?;
            }
            let cpus: Vec<String> = cpus.iter().map(usize::to_string).collect();
            job.write("cpuset.cpus", &cpus.join(","))?;
        }
        if let Some(((version, job), bytes)) = self.memory.as_ref().zip(memory_bytes) {
            job.create()?;
            let (limit, swap, swap_bytes) = match version {
                CgroupVersion::V2 => ("memory.max", "memory.swap.max", 0),
                CgroupVersion::V1 => {
                    ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes)
                }
            };
            job.write(limit, &bytes.to_string())?;
            // The file is missing where swap is not accounted.
            let _ = job.write(swap, &swap_bytes.to_string());
        }
        Ok(())
    }

    /// Moves the calling process, which must have only one thread, into the job's cgroups.
    pub(super) fn enter(&self) -> io::Result<()> {
        let frozen_with = self.freezer.as_ref().map(|(_, job)| job.dir());
        let others = [&self.cpuset, &self.memory].into_iter().flatten();
        let others = others.filter(|(_, job)| Some(job.dir()) != frozen_with).cloned();
        let launch = self.freezer.as_ref().map(|(version, job)| (*version, job.child(LAUNCH)));
        others.chain(launch).try_for_each(|(version, cgroup)| match version {
            // A thread that moves itself spares the kernel a lock that takes milliseconds.
            CgroupVersion::V1 => cgroup.write("tasks", "0"),
            CgroupVersion::V2 => cgroup.write("cgroup.procs", "0"),
        })
    }

    /// Whether the kernel has killed a process for passing the memory limit.
    pub(super) fn ran_out_of_memory(&self) -> bool {
        let events = self.memory.as_ref().and_then(|(version, job)| match version {
            CgroupVersion::V2 => job.read("memory.events").ok(),
            CgroupVersion::V1 => job.read("memory.oom_control").ok(),
        });
        let mut kills =
            events.iter().flat_map(|it| it.lines()).filter_map(|it| it.strip_prefix("oom_kill "));
        kills.any(|count| count != "0")
    }

    /// Kills every process of the job, and then thaws it: under v1, a frozen process cannot die.
    pub(super) fn kill(&self) {
        if let Some((version, job)) = &self.freezer {
            // This file exists from Linux 5.14, and kills atomically, so no process escapes by forking.
            let _ = job.write("cgroup.kill", "1");
            let open = |pid| Some((pid, Pidfd::open(pid).ok()?));
            let opened: Vec<_> = members(job.dir()).into_iter().filter_map(open).collect();
            // List the members again, since a pid may have been reused before its pidfd was opened.
            let still: BTreeSet<u32> = members(job.dir()).into_iter().collect();
            for (_, process) in opened.iter().filter(|(pid, _)| still.contains(pid)) {
                let _ = process.signal(Some(Signal::SIGKILL));
            }
            thaw_children(*version, job.dir());
        }
    }

    /// Removes the cgroups. Returns `false` if one of them still has a process.
    pub(super) fn remove(&self) -> bool {
        let all = [&self.freezer, &self.cpuset, &self.memory].into_iter().flatten();
        all.filter(|(_, job)| remove_tree(job.dir()).is_err()).count() == 0
    }
}

/// Our v2 cgroup, with cpuset and memory enabled below.
fn delegated() -> io::Result<Cgroup> {
    let own = Cgroup::own(CgroupHierarchy::Unified)?;
    let parent = if own.dir().ends_with(DAEMON) { own.parent() } else { own };
    enable_controllers(parent, |processes| processes == [std::process::id()])
}

/// The v2 cgroup that `/proc/PID/cgroup` would call `path`, with cpuset and memory enabled below.
fn take_over(path: &Path) -> io::Result<Cgroup> {
    let mut root = Cgroup::own(CgroupHierarchy::Unified)?;
    while root.parent().dir().join("cgroup.procs").exists() {
        root = root.parent();
    }
    enable_controllers(root.child(path.to_string_lossy().trim_start_matches('/')), |_| true)
}

fn enable_controllers(parent: Cgroup, may_move: impl Fn(&[u32]) -> bool) -> io::Result<Cgroup> {
    let enable = || parent.write("cgroup.subtree_control", "+cpuset +memory");
    if enable().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
        let processes: Vec<u32> =
            parent.read("cgroup.procs")?.lines().flat_map(str::parse).collect();
        if may_move(&processes) {
            let aside = parent.child(DAEMON);
            aside.create()?;
            // Errors are ignored: an exited process need not move, and one that stays fails below.
            for pid in processes.into_iter().filter(|&pid| pid > 0) {
                let _ = aside.admit(pid);
            }
        }
    }
    enable().map(|()| parent.clone())
}

//! Checks of the machine's prerequisites, and the kernel's view of the test's processes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Pid, geteuid};

use crate::prerequisite::need;

/// Skips the test unless it runs as root.
pub fn need_root() -> Result<()> {
    need(geteuid().is_root(), "root")
}

/// Finds a program on the path, or skips the test.
pub fn need_program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    need(found.is_some(), name)?;
    Ok(found.unwrap_or_default())
}

/// Skips the test unless this value of `--freezer` can work here.
pub fn need_freezer(freezer: &str) -> Result<()> {
    let hierarchy = match freezer {
        "v2" => CgroupTree::Unified,
        "v1" => FREEZER,
        _ => return Ok(()),
    };
    need_root()?;
    need(hierarchy.cgroup_of(Pid::this()).is_some(), format!("the cgroup {freezer} freezer"))
}

fn proc_file(pid: Pid, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into()
}

fn state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = proc_file(pid, "stat");
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, Pid::from_raw(fields.next()?.parse().ok()?)))
}

/// The live descendants of this process.
pub fn descendants() -> Vec<Pid> {
    let all: Vec<_> = (fs::read_dir("/proc").into_iter().flatten().flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
        .filter_map(|pid| Some((pid, state_and_parent(pid)?)))
        .collect();
    let (mut living, mut parents) = (Vec::new(), vec![Pid::this()]);
    while let Some(next) = parents.pop() {
        for &(pid, (state, _)) in all.iter().filter(|(_, (_, parent))| *parent == next) {
            parents.push(pid);
            living.extend((state != 'Z').then_some(pid));
        }
    }
    living
}

/// The CPU time of a process's main thread, and whether that thread is asleep.
pub(crate) fn cpu_time_and_sleep(pid: Pid) -> Result<(Duration, bool)> {
    let statistics = proc_file(pid, "schedstat");
    let nanoseconds = statistics.split(' ').next().unwrap_or_default().parse()?;
    Ok((Duration::from_nanos(nanoseconds), matches!(state_and_parent(pid), Some(('S', _)))))
}

pub(crate) fn describe(pid: Pid) -> String {
    let state = state_and_parent(pid).map_or('?', |(state, _)| state);
    format!("{pid} {state} {}", proc_file(pid, "cmdline").replace('\0', " "))
}

#[derive(Clone, Copy)]
enum CgroupTree {
    Unified,
    /// The v1 tree of this controller.
    Legacy(&'static str),
}

const FREEZER: CgroupTree = CgroupTree::Legacy("freezer");

impl CgroupTree {
    fn cgroup_of(self, pid: Pid) -> Option<PathBuf> {
        let has = |list: &str, wanted| list.split(',').any(|name| name == wanted);
        let mounts = proc_file(Pid::this(), "mounts");
        let mount = mounts.lines().find_map(|line| {
            match (self, line.split(' ').collect::<Vec<_>>().as_slice()) {
                (Self::Unified, &[_, at, "cgroup2", ..]) => Some(at),
                (Self::Legacy(name), &[_, at, "cgroup", options, ..]) if has(options, name) => {
                    Some(at)
                }
                _ => None,
            }
        })?;
        proc_file(pid, "cgroup").lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            match self {
                Self::Unified => controllers.is_empty(),
                Self::Legacy(name) => has(controllers, name),
            }
            .then(|| Path::new(mount).join(path))
        })
    }
}

/// The freezer that has stopped a process, named as `--freezer` does. `None` if it is not stopped.
pub fn frozen_by(pid: Pid) -> Option<&'static str> {
    let says = |hierarchy: CgroupTree, file, word| {
        let text = hierarchy.cgroup_of(pid).and_then(|dir| fs::read_to_string(dir.join(file)).ok());
        text.is_some_and(|text| text.contains(word))
    };
    if says(CgroupTree::Unified, "cgroup.events", "frozen 1") {
        Some("v2")
    } else if says(FREEZER, "freezer.state", "FROZEN") {
        Some("v1")
    } else {
        matches!(state_and_parent(pid), Some(('T', _))).then_some("signal")
    }
}

/// The cgroups that the Lockstep process `pid` has created under this process's cgroups.
pub(crate) fn cgroups_made_by(pid: Pid) -> impl Iterator<Item = PathBuf> {
    ["freezer", "cpuset", "memory", "cpu"]
        .map(CgroupTree::Legacy)
        .into_iter()
        .chain([CgroupTree::Unified])
        .filter_map(|hierarchy| hierarchy.cgroup_of(Pid::this()))
        .flat_map(|own| fs::read_dir(own).into_iter().flatten().flatten())
        .filter(move |it| {
            format!("{}-", it.file_name().display()).starts_with(&format!("lockstep-{pid}-"))
        })
        .map(|entry| entry.path())
}

/// Creates a cgroup of a v1 controller, named so that the rig removes it along with the process
/// `owner`.
pub fn new_cgroup(controller: &'static str, owner: Pid) -> Result<PathBuf> {
    let own = CgroupTree::Legacy(controller).cgroup_of(Pid::this());
    let own = own.with_context(|| format!("no v1 {controller} controller"))?;
    let cgroup = own.join(format!("lockstep-{owner}"));
    fs::create_dir(&cgroup)?;
    Ok(cgroup)
}

/// Thaws and removes a tree of cgroups. A process frozen by the v1 freezer does not die until it is
/// thawed.
pub(crate) fn thaw_and_remove(cgroup: &Path) {
    let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
    for child in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if child.path().is_dir() {
            thaw_and_remove(&child.path());
        }
    }
    let _ = fs::remove_dir(cgroup);
}

/// A BPF object, by the id that the kernel gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BpfObject {
    /// A link, which holds probes.
    Link(u32),
    /// A program. It exists while any probe runs it, with or without a link.
    Program(u32),
}

impl BpfObject {
    /// The objects that a process has open.
    pub fn held_by(pid: Pid) -> BTreeSet<Self> {
        let mut objects = BTreeSet::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten() {
            for line in fs::read_to_string(entry.path()).unwrap_or_default().lines() {
                objects.extend(match line.split_once(":\t") {
                    Some(("link_id", id)) => id.parse().ok().map(Self::Link),
                    Some(("prog_id", id)) => id.parse().ok().map(Self::Program),
                    _ => None,
                });
            }
        }
        objects
    }

    /// Whether the object still exists in the kernel.
    pub fn exists(self) -> Result<bool> {
        const BPF_PROG_GET_NEXT_ID: libc::c_long = 11;
        const BPF_LINK_GET_NEXT_ID: libc::c_long = 31;
        let (command, id) = match self {
            Self::Link(id) => (BPF_LINK_GET_NEXT_ID, id),
            Self::Program(id) => (BPF_PROG_GET_NEXT_ID, id),
        };
        let mut start_and_next = [id - 1, 0];
        // SAFETY: these commands read the first word of the attributes and write the second.
        let status = unsafe {
            libc::syscall(libc::SYS_bpf, command, &raw mut start_and_next, size_of::<[u32; 2]>())
        };
        match Errno::result(status) {
            Err(Errno::ENOENT) => Ok(false),
            result => result.map(|_| start_and_next[1] == id).context("looking up a BPF object"),
        }
    }
}

/// Whether this is the disposable machine of `cargo xtask vm`.
pub fn is_guest() -> bool {
    std::env::var_os("LOCKSTEP_TEST_GUEST").is_some()
}

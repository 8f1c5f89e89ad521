//! Finding, creating and removing cgroups.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lockstep_launcher::batch_system_of;
use lockstep_sys::os::cgroup_mounts;
use procfs::process::MountInfo;
use serde::{Deserialize, Serialize};

/// The cgroup version of a freezer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CgroupVersion {
    V2,
    V1,
}

impl CgroupVersion {
    pub(crate) const fn hierarchy(self) -> CgroupHierarchy {
        match self {
            Self::V2 => CgroupHierarchy::Unified,
            Self::V1 => CgroupHierarchy::Legacy("freezer"),
        }
    }

    /// The file that freezes and thaws.
    pub(crate) const fn control(self) -> &'static str {
        match self {
            Self::V2 => "cgroup.freeze",
            Self::V1 => "freezer.state",
        }
    }

    /// The value to write to the [control file](Self::control).
    pub(crate) const fn word(self, frozen: bool) -> &'static [u8] {
        match (self, frozen) {
            (Self::V2, true) => b"1",
            (Self::V2, false) => b"0",
            (Self::V1, true) => b"FROZEN",
            (Self::V1, false) => b"THAWED",
        }
    }

    /// The file that shows when every task has stopped, and the line that shows it.
    pub(crate) const fn confirmation(self) -> (&'static str, &'static str) {
        match self {
            Self::V2 => ("cgroup.events", "frozen 1"),
            Self::V1 => ("freezer.state", "FROZEN"),
        }
    }
}

/// A cgroup hierarchy.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CgroupHierarchy {
    /// The v2 tree.
    Unified,
    /// The v1 tree with this controller.
    Legacy(&'static str),
}

impl CgroupHierarchy {
    fn is_at(self, mount: &MountInfo) -> bool {
        match self {
            Self::Unified => mount.fs_type == "cgroup2",
            Self::Legacy(name) => {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(name)
            }
        }
    }

    /// The hierarchy's mount points.
    pub(crate) fn mount_points(self) -> Vec<PathBuf> {
        let mounts = cgroup_mounts().into_iter();
        mounts.filter(|mount| self.is_at(mount)).map(|mount| mount.mount_point).collect()
    }

    /// The path of a process's cgroup within this hierarchy.
    fn path_of(self, process: u32) -> io::Result<PathBuf> {
        let text = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
        self.path_in(&text).map(PathBuf::from).ok_or_else(|| self.missing())
    }

    fn path_in(self, membership: &str) -> Option<&str> {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let wanted = match self {
                Self::Unified => "",
                Self::Legacy(name) => name,
            };
            controllers.split(',').any(|name| name == wanted).then_some(path)
        })
    }

    fn missing(self) -> io::Error {
        io::Error::other(match self {
            Self::Unified => "cgroup v2 is not mounted".into(),
            Self::Legacy(name) => format!("the cgroup v1 {name} controller is not mounted"),
        })
    }
}

/// A cgroup, which need not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    dir: PathBuf,
    /// The path within the hierarchy, as `/proc/PID/cgroup` shows it.
    path: PathBuf,
}

impl Cgroup {
    /// The cgroup of this process.
    pub(crate) fn own(hierarchy: CgroupHierarchy) -> io::Result<Self> {
        Self::of(hierarchy, std::process::id())
    }

    /// The cgroup of a process, as the parent for new cgroups.
    ///
    /// Fails for a batch system's process. Slurm signals the processes listed in one `cgroup.procs`
    /// and ignores child cgroups, so a process that we moved would outlive `scancel`, and its node
    /// would be drained.
    pub(crate) fn of(hierarchy: CgroupHierarchy, pid: u32) -> io::Result<Self> {
        if let Some(system) = batch_system_of(pid) {
            let cause = format!("a {system} job's processes must stay in {system}'s cgroups");
            return Err(io::Error::other(cause));
        }
        Self::holding(hierarchy, pid)
    }

    /// The cgroup of a process, whoever made it.
    pub(crate) fn holding(hierarchy: CgroupHierarchy, pid: u32) -> io::Result<Self> {
        let path = hierarchy.path_of(pid)?;
        // A listed mount may be hidden under a later one.
        let dir = cgroup_mounts()
            .iter()
            .filter(|mount| hierarchy.is_at(mount))
            .filter_map(|mount| Some(mount.mount_point.join(path.strip_prefix(&mount.root).ok()?)))
            .find(|dir| dir.join("cgroup.procs").exists())
            .ok_or_else(|| hierarchy.missing())?;
        Ok(Self { dir, path })
    }

    #[cfg(test)]
    pub(crate) fn at(dir: &Path) -> Self {
        Self { dir: dir.into(), path: "/".into() }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn child(&self, name: &str) -> Self {
        Self { dir: self.dir.join(name), path: self.path.join(name) }
    }

    pub(crate) fn parent(&self) -> Self {
        let up = |path: &Path| path.parent().unwrap_or(path).to_owned();
        Self { dir: up(&self.dir), path: up(&self.path) }
    }

    /// This cgroup and those above it, without the root.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), |it| Some(it.parent()))
            .take(self.path.iter().count() - 1)
    }

    pub(crate) fn name(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    /// The child `lockstep-PID`, with a suffix if a process in another PID namespace has taken that
    /// name.
    pub(crate) fn unused_child(&self) -> Self {
        let name = format!("lockstep-{}", std::process::id());
        let mut child = self.child(&name);
        for suffix in 1.. {
            if !child.dir.exists() {
                break;
            }
            child = self.child(&format!("{name}.{suffix}"));
        }
        child
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        match fs::create_dir(&self.dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(failed("create", &self.dir, &error))
            }
            _ => Ok(()),
        }
    }

    /// Opens one of the cgroup's files for writing.
    pub(crate) fn open(&self, file: &str) -> io::Result<File> {
        let path = self.dir.join(file);
        File::options().write(true).open(&path).map_err(|error| failed("write", &path, &error))
    }

    pub(crate) fn write(&self, file: &str, text: &str) -> io::Result<()> {
        let written = self.open(file)?.write_all(text.as_bytes());
        written.map_err(|error| failed("write", &self.dir.join(file), &error))
    }

    pub(crate) fn read(&self, file: &str) -> io::Result<String> {
        let path = self.dir.join(file);
        fs::read_to_string(&path).map_err(|error| failed("read", &path, &error))
    }

    /// Moves a process into this cgroup. That takes milliseconds, during which the kernel cannot
    /// thaw any cgroup.
    pub(crate) fn admit(&self, pid: u32) -> io::Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    /// Whether a process is in this cgroup or a descendant.
    pub(crate) fn holds(&self, hierarchy: CgroupHierarchy, pid: u32) -> io::Result<bool> {
        Ok(hierarchy.path_of(pid)?.starts_with(&self.path))
    }

    /// Moves the processes of this cgroup and its children to `destination`, and removes these
    /// cgroups. Deeper cgroups were created by the job, and keep their processes.
    pub(crate) fn dissolve_into(&self, destination: &Self) -> io::Result<()> {
        // Retry, because a process can fork during the move, and one that is exiting cannot be
        // moved.
        for _ in 0..20 {
            if remove_tree(&self.dir).is_ok() {
                return Ok(());
            }
            for dir in children(&self.dir).into_iter().chain([self.dir.clone()]) {
                for pid in own_members(&dir) {
                    let _ = destination.admit(pid);
                }
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        remove_tree(&self.dir)
    }
}

/// The cgroups directly in `dir`.
pub(crate) fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|e| e.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()).collect()
}

fn own_members(dir: &Path) -> Vec<u32> {
    let members = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    // A process outside our PID namespace is listed as 0, and writing 0 would move this process.
    members.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).collect()
}

/// The processes in `dir` and below.
pub(crate) fn members(dir: &Path) -> Vec<u32> {
    children(dir).iter().flat_map(|child| members(child)).chain(own_members(dir)).collect()
}

/// Thaws a job's leaves. Deeper cgroups were created by the job, so their freezes are left alone.
pub(crate) fn thaw_children(version: CgroupVersion, job: &Path) {
    for leaf in children(job) {
        // The leaf may have just been removed.
        let _ = fs::write(leaf.join(version.control()), version.word(false));
    }
}

/// Removes every empty cgroup of a tree. Fails if any cgroup is left.
pub(crate) fn remove_tree(dir: &Path) -> io::Result<()> {
    for child in children(dir) {
        // If a child cannot be removed, removing `dir` fails below and reports it.
        let _ = remove_tree(&child);
    }
    match fs::remove_dir(dir) {
        Err(error) if dir.exists() => Err(error),
        _ => Ok(()),
    }
}

fn failed(verb: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn membership_is_found_by_controller() {
        let text = "9:name=systemd:/a\n6:cpu,freezer:/slurm/job:7\n0::/user.slice\n";
        assert_eq!(CgroupHierarchy::Unified.path_in(text), Some("/user.slice"));
        assert_eq!(CgroupHierarchy::Legacy("freezer").path_in(text), Some("/slurm/job:7"));
        assert_eq!(CgroupHierarchy::Legacy("cpuset").path_in(text), None);
    }
}

//! What a process's cgroups do to it, whoever made them: freeze it, and limit its memory.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::{MountInfo, Process};

/// Cgroup v1 shows no limit as the largest multiple of the page size.
const NO_LIMIT_BYTES: u64 = 1 << 62;

/// One of a process's cgroups.
struct CgroupDirectory<'a> {
    path: PathBuf,
    mount_point: &'a Path,
    is_v1: bool,
}

/// The process's cgroup in v2, and in the v1 hierarchy that has this controller, where mounted.
fn directories<'a>(
    pid: u32,
    controller: &str,
    mounts: &'a [MountInfo],
) -> Vec<CgroupDirectory<'a>> {
    let cgroups = Process::new(pid.cast_signed()).and_then(|process| process.cgroups());
    let find = |cgroup: procfs::ProcessCGroup| {
        let is_v1 = cgroup.controllers.iter().any(|name| name == controller);
        let mount = mounts.iter().find(|mount| match &*mount.fs_type {
            "cgroup" => is_v1 && mount.super_options.contains_key(controller),
            other => other == "cgroup2" && cgroup.hierarchy == 0,
        })?;
        let below = Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok()?;
        let mount_point = &mount.mount_point;
        Some(CgroupDirectory { path: mount_point.join(below), mount_point, is_v1 })
    };
    cgroups.into_iter().flatten().filter_map(find).collect()
}

/// The memory limit of one cgroup.
pub struct MemoryLimit {
    /// The limit.
    pub bytes: u64,
    directory: PathBuf,
    is_v1: bool,
}

impl MemoryLimit {
    /// The least limit of the process's cgroup and of those above it.
    pub fn of(pid: u32, mounts: &[MountInfo]) -> Option<Self> {
        let least = |CgroupDirectory { path, mount_point, is_v1 }| {
            let file = if is_v1 { "memory.limit_in_bytes" } else { "memory.max" };
            let limit = |directory: &Path| {
                Some(Self {
                    bytes: read_number(&directory.join(file))?,
                    directory: directory.into(),
                    is_v1,
                })
            };
            let above = path.ancestors().take_while(|path| path.starts_with(mount_point));
            above.filter_map(limit).min_by_key(|it| it.bytes)
        };
        let limits = directories(pid, "memory", mounts).into_iter().filter_map(least);
        limits.min_by_key(|it| it.bytes).filter(|it| it.bytes < NO_LIMIT_BYTES)
    }

    /// What is left below the limit. The kernel can take the page cache back, so that counts too.
    pub fn available_bytes(&self) -> Option<u64> {
        let (file, prefix) =
            if self.is_v1 { ("memory.usage_in_bytes", "total_") } else { ("memory.current", "") };
        let stat = fs::read_to_string(self.directory.join("memory.stat")).ok()?;
        let cached = |line: &str| {
            let (name, bytes) = line.strip_prefix(prefix)?.split_once(' ')?;
            bytes.parse::<u64>().ok().filter(|_| matches!(name, "active_file" | "inactive_file"))
        };
        let cached: u64 = stat.lines().filter_map(cached).sum();
        let used = read_number(&self.directory.join(file))?.saturating_sub(cached);
        Some(self.bytes.saturating_sub(used))
    }
}

fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// A cgroup's state file, and the line in it that means frozen.
pub struct FreezerState {
    file: PathBuf,
    frozen: &'static str,
    /// Whether the cgroup is one that Lockstep made.
    pub is_ours: bool,
}

impl FreezerState {
    /// The process's state file in each version of cgroups that is mounted.
    pub fn all(pid: u32, mounts: &[MountInfo]) -> Vec<Self> {
        let state = |CgroupDirectory { path, mount_point, is_v1 }| {
            let (file, frozen) =
                if is_v1 { ("freezer.state", "FROZEN") } else { ("cgroup.events", "frozen 1") };
            let mut names = path.iter().skip(mount_point.iter().count());
            let is_ours = names.any(|name| name.as_encoded_bytes().starts_with(b"lockstep-"));
            Self { file: path.join(file), frozen, is_ours }
        };
        directories(pid, "freezer", mounts).into_iter().map(state).collect()
    }

    /// Whether the cgroup, or one above it, is frozen now.
    pub fn is_frozen(&self) -> bool {
        fs::read_to_string(&self.file).is_ok_and(|text| text.lines().any(|it| it == self.frozen))
    }
}

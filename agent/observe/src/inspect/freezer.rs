//! Tells whether a process's cgroup is frozen, by Lockstep or by anything else.

use std::fs;
use std::path::PathBuf;

use procfs::process::{MountInfo, Process};

/// A cgroup's state file, and the line in it that means frozen.
pub(super) struct FreezerState {
    file: PathBuf,
    frozen: &'static str,
    /// Whether the cgroup is one that Lockstep made.
    pub is_ours: bool,
}

impl FreezerState {
    /// The process's state file in each version of cgroups that is mounted.
    pub fn all(pid: u32, mounts: &[MountInfo]) -> Vec<Self> {
        let cgroups = Process::new(pid.cast_signed()).and_then(|process| process.cgroups());
        let find = |cgroup: procfs::ProcessCGroup| {
            let is_v1 = cgroup.controllers.iter().any(|name| name == "freezer");
            let mount = mounts.iter().find(|mount| match &*mount.fs_type {
                "cgroup" => is_v1 && mount.super_options.contains_key("freezer"),
                other => other == "cgroup2" && cgroup.hierarchy == 0,
            })?;
            let path = PathBuf::from(&cgroup.pathname);
            let (file, frozen) =
                if is_v1 { ("freezer.state", "FROZEN") } else { ("cgroup.events", "frozen 1") };
            let file = mount.mount_point.join(path.strip_prefix(&mount.root).ok()?).join(file);
            Some(Self { file, frozen, is_ours: cgroup.pathname.contains("/lockstep-") })
        };
        cgroups.into_iter().flatten().filter_map(find).collect()
    }

    pub fn is_frozen(&self) -> bool {
        fs::read_to_string(&self.file).is_ok_and(|text| text.lines().any(|it| it == self.frozen))
    }
}

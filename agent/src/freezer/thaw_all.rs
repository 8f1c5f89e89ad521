//! `lockstep thaw`: thaws whatever any Lockstep process has left frozen, without a daemon.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use lockstep_sys::process::{Pidfd, Variables, family};
use nix::sys::signal::Signal;

use crate::cgroup::{CgroupVersion, children, members};
use crate::scavenging::{held_scavengers, lift_quota};

/// Something that was frozen.
#[derive(Debug)]
pub enum Frozen {
    /// A cgroup that Lockstep created, or that of a scavenger job.
    Cgroup(PathBuf),
    /// A process of one of our jobs, stopped by a signal.
    Process(u32),
}

/// Thaws everything, or only the cgroups and processes that hold a descendant of `under`. Returns
/// the result of each thaw.
pub fn thaw_all(under: Option<u32>) -> Vec<(Frozen, io::Result<()>)> {
    let scope: Option<BTreeSet<u32>> =
        under.map(|root| family(root).iter().map(|stat| stat.pid.cast_unsigned()).collect());
    let is_meant = |pid: &u32| scope.as_ref().is_none_or(|scope| scope.contains(pid));
    let mut outcomes = Vec::new();
    for version in [CgroupVersion::V2, CgroupVersion::V1] {
        let mut leaves = Vec::new();
        for root in version.hierarchy().mount_points() {
            find_leaves(&root, &mut leaves);
        }
        for leaf in leaves.into_iter().filter(|leaf| is_frozen(version, leaf)) {
            if scope.is_none() || members(&leaf).iter().any(is_meant) {
                let outcome = std::fs::write(leaf.join(version.control()), version.word(false));
                outcomes.push((Frozen::Cgroup(leaf), outcome));
            }
        }
    }
    for (version, cgroup) in held_scavengers() {
        if scope.is_none() || members(&cgroup).iter().any(is_meant) {
            outcomes.push((Frozen::Cgroup(cgroup.clone()), lift_quota(version, &cgroup)));
        }
    }
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let stopped = processes.filter_map(|it| it.stat().ok()).filter(|stat| stat.state == 'T');
    for stat in stopped {
        let pid = stat.pid.cast_unsigned();
        if is_meant(&pid) && is_ours(pid) {
            let outcome = Pidfd::of(&stat).and_then(|it| it.signal(Some(Signal::SIGCONT)));
            outcomes.push((Frozen::Process(pid), outcome));
        }
    }
    outcomes
}

/// Collects Lockstep's leaves by their names. Cgroups below a leaf were created by the job, so
/// their freezes are left alone.
fn find_leaves(directory: &Path, leaves: &mut Vec<PathBuf>) {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    for child in children(directory) {
        let is_in_job = name(directory).starts_with("lockstep-")
            || directory.parent().is_some_and(|above| name(above).starts_with("lockstep-"));
        let own = name(&child);
        let is_leaf = is_in_job && (own == super::LAUNCH || own.starts_with("rank-"));
        if is_leaf || own.starts_with("lockstep-") && own.contains("-rank-") {
            leaves.push(child.clone());
        }
        find_leaves(&child, leaves);
    }
}

fn is_frozen(version: CgroupVersion, leaf: &Path) -> bool {
    let own_setting =
        if version == CgroupVersion::V2 { version.control() } else { "freezer.self_freezing" };
    std::fs::read(leaf.join(own_setting)).is_ok_and(|text| text.starts_with(b"1"))
}

fn is_ours(pid: u32) -> bool {
    let variables = Variables::of(pid);
    let is_keeper =
        std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"job-keeper\n");
    is_keeper
        || ["LOCKSTEP_JOB", "LOCKSTEP_JOB_ID"].iter().any(|name| variables.get(name).is_some())
}

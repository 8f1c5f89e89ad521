//! Tests the freezers and the cpuset controller on a real process, for `lockstep doctor`.

use std::io;
use std::time::{Duration, Instant};

use lockstep_model::FreezerKind;
use lockstep_sys::affinity;
use lockstep_sys::process::Sleeper;

use super::freeze::Leaf;
use crate::cgroup::{Cgroup, CgroupHierarchy, remove_tree};

/// A description for the user of what worked, or of why it failed.
pub type SelfTestResult = Result<String, String>;

/// Freezes and thaws a child process. It leaves nothing behind.
pub fn try_freezer(kind: FreezerKind) -> SelfTestResult {
    let trial = match super::cgroup_version(kind) {
        Some(version) => in_scratch_cgroup(version.hierarchy(), |cgroup, child| {
            cgroup.admit(child)?;
            freeze_and_thaw(&Leaf::cgroup(version, cgroup)?)?;
            Ok(format!("froze and thawed a process under {}", cgroup.parent().dir().display()))
        }),
        None => Sleeper::spawn().and_then(|child| {
            freeze_and_thaw(&Leaf::process(child.pid())?)?;
            Ok("stopped and continued a process".into())
        }),
    };
    trial.map_err(|error| error.to_string())
}

/// Confines a child process to one CPU, by cgroup v2 or else v1. It leaves nothing behind.
pub fn try_cpuset() -> SelfTestResult {
    let v2 = in_scratch_cgroup(CgroupHierarchy::Unified, |cgroup, child| {
        if !cgroup.read("cgroup.controllers")?.split_whitespace().any(|name| name == "cpuset") {
            return Err(io::Error::other(
                "Lockstep's cgroup does not enable the cpuset controller for its children",
            ));
        }
        confine(cgroup, child)
    });
    v2.or_else(|v2| {
        let v1 = in_scratch_cgroup(CgroupHierarchy::Legacy("cpuset"), |cgroup, child| {
            cgroup.write("cpuset.mems", &cgroup.parent().read("cpuset.mems")?)?;
            confine(cgroup, child)
        });
        v1.map_err(|v1| format!("v2: {v2}; v1: {v1}"))
    })
}

fn in_scratch_cgroup(
    hierarchy: CgroupHierarchy,
    trial: impl FnOnce(&Cgroup, u32) -> io::Result<String>,
) -> io::Result<String> {
    let cgroup = Cgroup::own(hierarchy)?.unused_child();
    cgroup.create()?;
    let result = Sleeper::spawn().and_then(|child| trial(&cgroup, child.pid()));
    let removed =
        wait_until("the cgroup could not be removed", || remove_tree(cgroup.dir()).is_ok());
    result.and_then(|detail| removed.map(|()| detail))
}

fn freeze_and_thaw(leaf: &Leaf) -> io::Result<()> {
    leaf.set_frozen(true)?;
    let froze = wait_until("the process did not freeze", || leaf.has_stopped());
    leaf.set_frozen(false)?;
    froze?;
    wait_until("the process did not thaw", || !leaf.has_stopped())
}

fn confine(cgroup: &Cgroup, child: u32) -> io::Result<String> {
    let cpu = affinity::get(child)?.first().copied().unwrap_or_default();
    cgroup.write("cpuset.cpus", &cpu.to_string())?;
    cgroup.admit(child)?;
    if affinity::get(child)? != [cpu] {
        return Err(io::Error::other("the process kept its other CPUs"));
    }
    Ok(format!("confined a process to CPU {cpu} under {}", cgroup.parent().dir().display()))
}

fn wait_until(failure: &str, done: impl Fn() -> bool) -> io::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let start = Instant::now();
    while !done() {
        if start.elapsed() > TIMEOUT {
            return Err(io::Error::other(format!("{failure} within {TIMEOUT:?}")));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

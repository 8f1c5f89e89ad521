//! Checks the order of the crates, as `docs/architecture.md` gives it.

use anyhow::{Result, ensure};

use crate::shell::{RunCommand, cargo, step};

/// A crate may depend only on those before it.
const ORDER: [&str; 16] = [
    "lockstep-abi",
    "lockstep-pmpi",
    "lockstep-model",
    "lockstep-parking",
    "lockstep-sys",
    "lockstep-text",
    "lockstep-config",
    "lockstep-launcher",
    "lockstep-wire",
    "lockstep-observe",
    "lockstep-agent",
    "lockstep-place",
    "lockstep-sched",
    "lockstep-farm",
    "lockstep-report",
    "lockstep",
];

/// The crates that only compute, and the libraries that would give them I/O.
const PURE: [&str; 5] =
    ["lockstep-model", "lockstep-parking", "lockstep-place", "lockstep-sched", "lockstep-report"];
const IO_LIBRARIES: [&str; 4] = ["tokio", "rustls", "aya", "lockstep-sys"];

/// Fails on each dependency, direct or not, that breaks the order.
pub fn check() -> Result<()> {
    step("Checking the order of the crates");
    let mut faults = Vec::new();
    for package in ORDER {
        let mut tree = cargo();
        tree.args(["tree", "--locked", "--edges=normal", "--prefix=none", "--package", package]);
        for line in tree.read()?.lines().skip(1) {
            let dependency = line.split(' ').next().unwrap_or(line);
            if !may_use(package, dependency) {
                faults.push(format!("{package} must not depend on {dependency}"));
            }
        }
    }
    faults.sort();
    faults.dedup();
    ensure!(faults.is_empty(), "{}\nSee xtask/src/layers.rs", faults.join("\n"));
    Ok(())
}

fn may_use(package: &str, dependency: &str) -> bool {
    if PURE.contains(&package) && IO_LIBRARIES.contains(&dependency) {
        return false;
    }
    match (package, dependency) {
        ("lockstep-farm", "lockstep-agent") => false,
        // A new crate of ours is refused until it has a place in the order.
        _ if dependency.starts_with("lockstep") => {
            ORDER.iter().take_while(|&&it| it != package).any(|&it| it == dependency)
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::may_use;

    #[test]
    fn dependencies_point_up_and_pure_crates_get_no_io() {
        assert!(may_use("lockstep-wire", "lockstep-model"));
        assert!(may_use("lockstep-wire", "tokio"));
        assert!(!may_use("lockstep-model", "lockstep-wire"));
        assert!(!may_use("lockstep-sched", "tokio"));
        assert!(!may_use("lockstep-farm", "lockstep-agent"));
        assert!(!may_use("lockstep", "lockstep-unlisted"));
    }
}

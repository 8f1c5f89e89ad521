//! Installing and unpacking Debian and Ubuntu packages.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::shell::{RunCommand, step};
use crate::{host, root};

/// Whether this machine's packages come from apt.
pub fn is_present() -> bool {
    host::which("apt-get").is_some()
}

/// Installs those of `packages` that are missing. If it cannot, the error lists them.
pub fn install(packages: &[&str]) -> Result<()> {
    ensure!(is_present(), "install your system's equivalents of Debian's {}", packages.join(" "));
    let missing: Vec<&str> = packages.iter().copied().filter(|it| !is_installed(it)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    ensure!(root::is_available("to install packages"), "have root run: apt-get install {list}");
    step(format!("Installing {list}"));
    // A failed update is only a warning: one unreachable source fails it, and may have nothing to
    // do with these packages.
    if let Err(error) = apt_get(&["update"]).run() {
        eprintln!("warning: {error:#}");
    }
    apt_get(&["install", "--yes", "--no-install-recommends"]).args(missing).run()
}

fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}\n", package]);
    query.read().is_ok_and(|states| states.lines().any(|state| state == "installed"))
}

fn apt_get(arguments: &[&str]) -> Command {
    let mut apt = Command::new("apt-get");
    apt.args(["-qq", "-o", "DPkg::Lock::Timeout=300"]).args(arguments);
    apt.env("DEBIAN_FRONTEND", "noninteractive");
    let mut apt = root::elevate(apt);
    // dpkg's progress stays out of standard output, where `bench` prints its tables.
    apt.stdin(Stdio::null()).stdout(io::stderr());
    apt
}

/// Unpacks a package's files without installing it. `apt` is `apt-get` with any options.
pub fn unpack(mut apt: Command, package: &str, into: &Path) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    apt.args(["download", package]).current_dir(&downloads).read()?;
    let archive = fs::read_dir(&downloads)?.next().context("apt-get downloaded nothing")??;
    Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(into).run()
}

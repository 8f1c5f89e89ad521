//! The usual way to time MPI calls with eBPF, for comparison.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::daemon::Daemon;
use super::outcome::Printed;
use super::rig::BenchRig;
use crate::shell::RunCommand;

/// Runs a shell command while bpftrace sums the time that `executable` spends in `functions`.
///
/// A probe traps every process that maps its file, so the job gets a private copy of the library.
pub fn trace(rig: &BenchRig, executable: &Path, functions: &[&str], line: &str) -> Result<Printed> {
    let directory = tempfile::tempdir_in(rig.path("."))?;
    let libraries = Command::new("ldd").arg(executable).read()?;
    let (name, original) = mpi_library(&libraries).context("ldd names no MPI library")?;
    let copy = directory.path().join(name);
    fs::copy(original, &copy)?;

    let mut bpftrace = Command::new("bpftrace");
    bpftrace.args(["-B", "none", "-e", &script(&copy, functions)]);
    let mut bpftrace = Daemon::start(&mut bpftrace, rig.path("bpftrace.log"))?;
    // bpftrace prints a probe's output only once all probes are attached.
    bpftrace.wait_for(|log| log.lines().any(|line| line == "ready").then_some(()))?;
    let printed = rig.shell(line).env("LD_LIBRARY_PATH", directory.path()).read()?;
    bpftrace.stop(Signal::SIGINT)?;
    ensure!(bpftrace.log().contains("@ns["), "bpftrace saw no call of {}", executable.display());
    Ok(Printed(printed))
}

/// The name and the path of the MPI library in `ldd`'s output.
fn mpi_library(libraries: &str) -> Option<(&str, &str)> {
    let mut libraries = libraries.lines().filter_map(|line| line.trim().split_once(" => "));
    let (name, rest) = libraries
        .find(|(name, _)| name.starts_with("libmpi.so") || name.starts_with("libmpich.so"))?;
    Some((name, rest.rsplit_once(" (")?.0))
}

fn script(library: &Path, functions: &[&str]) -> String {
    let probes = |kind: &str| {
        let probe = |function| format!("{kind}:{}:PMPI_{function}", library.display());
        functions.iter().map(probe).collect::<Vec<_>>().join(",")
    };
    format!(
        r#"{} {{ @since[tid] = nsecs; }}
        {} /@since[tid]/ {{ @ns[pid] = sum(nsecs - @since[tid]); }}
        interval:ms:200 {{ printf("ready\n"); }}"#,
        probes("uprobe"),
        probes("uretprobe"),
    )
}

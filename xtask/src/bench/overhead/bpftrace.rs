//! The usual way to time MPI calls with eBPF, for comparison.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::bench::daemon::Daemon;
use crate::bench::rig::BenchRig;
use crate::shell::RunCommand;

/// A copy of a program's MPI library, since bpftrace's probes trap every process that maps their
/// file.
pub struct PrivateMpi {
    directory: TempDir,
    library: PathBuf,
}

impl PrivateMpi {
    pub fn copy(rig: &BenchRig, executable: &Path) -> Result<Self> {
        let directory = tempfile::tempdir_in(rig.path("."))?;
        let libraries = Command::new("ldd").arg(executable).read()?;
        let (name, original) = mpi_library(&libraries).context("ldd names no MPI library")?;
        let library = directory.path().join(name);
        fs::copy(original, &library)?;
        Ok(Self { directory, library })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Calls `measure` while bpftrace sums the time in `functions`, which are words without `MPI_`.
    pub fn traced<T>(
        &self,
        rig: &BenchRig,
        functions: &str,
        measure: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut bpftrace = Command::new("bpftrace");
        bpftrace.args(["-B", "none", "-e", &script(&self.library, functions)]);
        let mut bpftrace = Daemon::start(&mut bpftrace, rig.path("bpftrace.log"))?;
        // bpftrace prints a probe's output only once all probes are attached.
        bpftrace.wait_for(|log| log.lines().any(|line| line == "ready").then_some(()))?;
        let measured = measure()?;
        bpftrace.stop(Signal::SIGINT)?;
        ensure!(
            bpftrace.log().contains("@ns["),
            "bpftrace saw no call in {}",
            self.library.display()
        );
        Ok(measured)
    }
}

/// The name and the path of the MPI library in `ldd`'s output.
fn mpi_library(libraries: &str) -> Option<(&str, &str)> {
    let mut libraries = libraries.lines().filter_map(|line| line.trim().split_once(" => "));
    let (name, rest) = libraries
        .find(|(name, _)| name.starts_with("libmpi.so") || name.starts_with("libmpich.so"))?;
    Some((name, rest.rsplit_once(" (")?.0))
}

fn script(library: &Path, functions: &str) -> String {
    let probes = |kind: &str| {
        let probe = |function| format!("{kind}:{}:PMPI_{function}", library.display());
        functions.split(' ').map(probe).collect::<Vec<_>>().join(",")
    };
    format!(
        r#"{} {{ @since[tid] = nsecs; }}
        {} /@since[tid]/ {{ @ns[pid] = sum(nsecs - @since[tid]); }}
        interval:ms:200 {{ printf("ready\n"); }}"#,
        probes("uprobe"),
        probes("uretprobe"),
    )
}

//! The compiled programs, and running them with and without Lockstep.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::time::ClockId;
use nix::unistd::Pid;
use tempfile::TempDir;

use super::mpi::{self, Mpi, RankLayout};
use super::outcome::{Observed, Printed};
use crate::shell::{RunCommand, display, quote};

const SOURCES: [(&str, &str); 10] = [
    ("common.h", include_str!("programs/common.h")),
    ("calls.c", include_str!("programs/calls.c")),
    ("doze.c", include_str!("programs/doze.c")),
    ("gaps.c", include_str!("programs/gaps.c")),
    ("loop.c", include_str!("programs/loop.c")),
    ("rate.c", include_str!("programs/rate.c")),
    ("step.c", include_str!("programs/step.c")),
    ("truth.c", include_str!("programs/truth.c")),
    ("melt.in", include_str!("programs/melt.in")),
    ("slab.in", include_str!("programs/slab.in")),
];

pub struct BenchRig {
    pub mpis: Vec<Mpi>,
    /// Iterations of the programs' `work` in a microsecond. It is measured once, so that all runs
    /// do the same work.
    pub rate: f64,
    quick: bool,
    rounds: Option<u16>,
    products: PathBuf,
    /// The working directory of every command.
    scratch: TempDir,
}

impl BenchRig {
    pub fn new(
        products: PathBuf,
        mpis: Vec<Mpi>,
        quick: bool,
        rounds: Option<u16>,
    ) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let mut rig = Self { mpis, rate: 0.0, quick, rounds, products, scratch };
        for (name, text) in SOURCES {
            fs::write(rig.path(name), text)?;
            let Some(stem) = name.strip_suffix(".c") else { continue };
            for mpi in rig.mpis.iter().map(|mpi| mpi.suffix()) {
                rig.shell(&format!("mpicc.{mpi} -O2 -Wall {name} -o {stem}.{mpi}")).read()?;
            }
        }
        rig.rate = rig.native(&format!("./rate.{}", rig.mpis[0].suffix()))?.number("rate")?;
        Ok(rig)
    }

    /// Chooses between the setting for a full run and that for `--quick`.
    pub fn pick<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    pub fn rounds(&self, usual: usize) -> usize {
        self.rounds.map_or(self.pick(usual, 1), usize::from)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// The shell command that launches one of our programs.
    pub fn job(&self, mpi: Mpi, layout: RankLayout, program: &str, arguments: &str) -> String {
        let program = self.path(&format!("{program}.{}", mpi.suffix()));
        format!("{} {} {arguments}", mpi.launcher(layout), quote(&program.to_string_lossy()))
    }

    pub fn shell(&self, line: &str) -> Command {
        let mut shell = self.command("bash".as_ref());
        shell.args(["-c", line]);
        shell
    }

    pub fn product(&self, name: &str) -> Command {
        self.command(&self.products.join(name))
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.scratch).envs(mpi::ENVIRONMENT).stdin(Stdio::null());
        // Print numbers with decimal points, whatever the user's locale.
        command.env("LC_ALL", "C");
        command
    }

    pub fn native(&self, line: &str) -> Result<Printed> {
        self.shell(line).read().map(Printed)
    }

    /// Runs a shell command under `lockstep run`.
    pub fn observed(&self, probe: &str, line: &str) -> Result<Observed> {
        self.lockstep("run", &["--probe", probe, "--", "bash", "-c", line])
    }

    pub fn lockstep(&self, subcommand: &str, arguments: &[&str]) -> Result<Observed> {
        let [report, output, errors] = ["report.json", "stdout", "stderr"].map(|it| self.path(it));
        let mut lockstep = self.product("lockstep");
        lockstep.arg(subcommand).arg("--report").arg(&report).args(arguments);
        lockstep.stdout(File::create(&output)?).stderr(File::create(&errors)?);
        let mut child = lockstep.spawn().context("cannot start lockstep")?;
        // Wait without reaping: until then the process's CPU clock can be read, and excludes its
        // jobs.
        let pid = Pid::from_raw(child.id().cast_signed());
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)?;
        let cpu = cpu_time(pid);
        let status = child.wait()?;
        let errors = fs::read_to_string(errors)?;
        ensure!(status.success(), "`{}` failed ({status})\n{}", display(&lockstep), errors.trim());
        Ok(Observed {
            printed: Printed(fs::read_to_string(output)?),
            report: serde_json::from_slice(&fs::read(report)?).context("cannot read the report")?,
            cpu: cpu?,
        })
    }
}

/// The processor time of all of a process's threads.
pub fn cpu_time(pid: Pid) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

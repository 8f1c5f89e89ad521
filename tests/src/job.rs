//! An MPI job of two ranks, and the files through which it talks to the test.

use std::fs;

use anyhow::{Context, Result};
use nix::unistd::Pid;

use crate::cmd;
use crate::command::Cmd;
use crate::ledger::Ledger;
use crate::mpi::Mpi;
use crate::rig::Rig;

/// A job that has yet to be started, by `mpirun` or under Lockstep.
#[derive(Clone)]
pub struct TestJob<'rig> {
    rig: &'rig Rig,
    name: String,
    launcher: Cmd,
    program: Cmd,
}

impl Rig {
    /// A job that runs a program from `tests/programs`.
    pub fn job(&self, mpi: Mpi, source: &str) -> Result<TestJob<'_>> {
        self.job_of(mpi, cmd![mpi.compile(self, source, &[])?])
    }

    /// A job that runs any command.
    pub fn job_of(&self, mpi: Mpi, program: Cmd) -> Result<TestJob<'_>> {
        Ok(TestJob { rig: self, name: "job".into(), launcher: mpi.launcher(self)?, program })
    }
}

impl TestJob<'_> {
    /// A copy with files of its own, for a test with several jobs.
    pub fn named(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// Gives the program an argument.
    pub fn arg(self, word: &str) -> Self {
        Self { program: self.program.arg(word), ..self }
    }

    /// Starts each rank through `wrapper`.
    pub fn each_rank_under(self, wrapper: Cmd) -> Self {
        Self { program: wrapper.running(&self.program), ..self }
    }

    /// Starts `mpirun` through `wrapper`.
    pub fn launched_under(self, wrapper: Cmd) -> Self {
        Self { launcher: wrapper.running(&self.launcher), ..self }
    }

    /// Starts the ranks with this command, and not with `mpirun`.
    pub fn launched_by(self, launcher: Cmd) -> Self {
        Self { launcher, ..self }
    }

    /// The `mpirun` command.
    pub fn command(&self) -> Cmd {
        // Open MPI's launchers race to make a shared directory, so each gets its own.
        let session = self.rig.path(format!("{}.tmp", self.name));
        (self.launcher.clone().running(&self.program))
            .env("JOB", &self.name)
            .env("OMPI_MCA_orte_tmpdir_base", session.display())
    }

    /// Waits until both ranks are in `pause_for_test`, and returns their ledgers up to that point.
    pub fn wait_until_paused(&self) -> Result<[Ledger; 2]> {
        self.rig.eventually(|| self.read("ready"))
    }

    /// The ranks' process ids, if both have paused.
    pub fn pids(&self) -> Result<[Pid; 2]> {
        let [first, second] = self.read("ready")?;
        Ok([first.fact("pid")?, second.fact("pid")?].map(|pid| Pid::from_raw(pid as i32)))
    }

    /// Lets a paused job continue.
    pub fn release(&self) -> Result<()> {
        Ok(fs::write(self.rig.path(format!("{}.go", self.name)), "")?)
    }

    /// The ledgers that the ranks wrote when they finished.
    pub fn ledgers(&self) -> Result<[Ledger; 2]> {
        self.read("ledger")
    }

    fn read(&self, suffix: &str) -> Result<[Ledger; 2]> {
        let read = |rank| {
            let name = format!("{}.{rank}.{suffix}", self.name);
            self.rig.read(&name)?.parse::<Ledger>().context(name)
        };
        Ok([read(0)?, read(1)?])
    }
}

//! The programs under test.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::command::Cmd;
use crate::prerequisite::need;
use crate::process::Output;
use crate::report::{ReportFile, ReportedJob};
use crate::rig::Rig;
use crate::{cmd, host};

const FILES: [&str; 3] = ["lockstep", "node-agent", "liblockstep_pmpi.so"];
const NOBODY: u32 = 65534;

/// A value of `--probe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Uprobes and the sampler.
    Ebpf,
    /// The preloaded library.
    Pmpi,
    /// The sampler alone.
    Sample,
}

impl Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Ebpf => "ebpf",
            Self::Pmpi => "pmpi",
            Self::Sample => "sample",
        })
    }
}

impl Route {
    /// Both routes that count calls.
    pub const BOTH: [Self; 2] = [Self::Ebpf, Self::Pmpi];

    /// The route that `lockstep doctor` should recommend, if `LOCKSTEP_TEST_ROUTE` gives one.
    pub fn announced() -> Option<String> {
        std::env::var("LOCKSTEP_TEST_ROUTE").ok()
    }

    /// The route that `lockstep run --probe auto` should take here.
    pub fn best() -> Self {
        if Self::Ebpf.need().is_ok() { Self::Ebpf } else { Self::Pmpi }
    }

    /// Skips the test if this route cannot work here. This does not ask Lockstep, whose answer is
    /// under test.
    pub fn need(self) -> Result<()> {
        if self != Self::Pmpi {
            host::need_root()?;
        }
        if self == Self::Ebpf {
            need(
                Self::announced().is_none_or(|route| route.ends_with("uprobe")),
                "a newer kernel",
            )?;
        }
        Ok(())
    }
}

/// A directory with `lockstep`, `node-agent` and the PMPI library, and the user who runs them.
pub struct Products {
    dir: PathBuf,
    user: Cmd,
}

impl Products {
    /// The programs in `LOCKSTEP_TEST_BIN_DIR`, or else those of the workspace's debug build.
    pub fn built() -> Result<Self> {
        let usual = || Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/debug");
        let dir = std::env::var_os("LOCKSTEP_TEST_BIN_DIR").map_or_else(usual, PathBuf::from);
        for file in FILES {
            ensure!(
                dir.join(file).exists(),
                "{file} is not in {}: run `cargo build`",
                dir.display()
            );
        }
        Ok(Self { dir: dir.canonicalize()?, user: Cmd::default() })
    }

    /// Copies of the programs in the scratch directory, since other users may be unable to read the
    /// build directory.
    pub(crate) fn public(rig: &Rig) -> Result<Self> {
        let (built, dir) = (Self::built()?.dir, rig.path("bin"));
        fs::create_dir(&dir)?;
        for (from, to) in FILES.map(|file| (built.join(file), dir.join(file))) {
            fs::hard_link(&from, &to).or_else(|_| fs::copy(from, to).map(drop))?;
        }
        Ok(Self { dir, user: Cmd::default() })
    }

    /// The programs, set up to run as an ordinary user.
    pub fn unprivileged(rig: &Rig) -> Result<Self> {
        if host::need_root().is_err() {
            return Self::built();
        }
        let dir = Self::public(rig)?.dir;
        rig.open_to(NOBODY)?;
        let user = cmd![host::need_program("setpriv")?.display(), "--clear-groups"]
            .args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")])
            .env("HOME", rig.path("").display());
        Ok(Self { dir, user })
    }

    /// The programs, started through `wrapper`.
    pub fn under(self, wrapper: Cmd) -> Self {
        Self { user: self.user.running(&wrapper), ..self }
    }

    /// Runs any command as these products' user.
    pub fn as_user(&self, command: &Cmd) -> Cmd {
        self.user.clone().running(command)
    }

    /// `lockstep` with a subcommand.
    pub fn lockstep(&self, subcommand: &str) -> Cmd {
        self.as_user(&cmd![self.dir.join("lockstep").display(), subcommand])
    }

    /// `node-agent`, with no flags.
    pub fn node_agent(&self) -> Cmd {
        self.as_user(&cmd![self.dir.join("node-agent").display()])
    }

    /// The path of the PMPI library.
    pub fn shim(&self) -> String {
        self.dir.join("liblockstep_pmpi.so").display().to_string()
    }
}

impl Rig {
    /// `lockstep` with a subcommand, set to write the report that [`Rig::report`] reads.
    pub fn lockstep(&self, subcommand: &str) -> Result<Cmd> {
        Ok(Products::built()?.lockstep(subcommand).args(["--report", "report.json"]))
    }

    /// The jobs in `report.json`, of which there must be `N`.
    pub fn report<const N: usize>(&self) -> Result<[ReportedJob; N]> {
        ReportFile::read(self, "report.json")?.into_jobs()
    }

    /// Runs a command under `lockstep run`, and returns its output and report even if it fails.
    pub fn observe_with(
        &self,
        route: Route,
        flags: &[&str],
        command: &Cmd,
    ) -> Result<(Output, ReportedJob)> {
        route.need()?;
        let run = self.lockstep("run")?.arg("--probe").arg(route).args(flags);
        let output = self.run(&run.arg("--").running(command))?;
        let [report] = self.report()?;
        ensure!(report.exit_code == output.code());
        ensure!(report.ranks.is_empty() || report.probe == Some(route.to_string()));
        Ok((output, report))
    }

    /// Runs a command that must succeed under `lockstep run`.
    pub fn observe(&self, route: Route, command: &Cmd) -> Result<ReportedJob> {
        let (output, report) = self.observe_with(route, &[], command)?;
        output.succeeded()?;
        Ok(report)
    }
}

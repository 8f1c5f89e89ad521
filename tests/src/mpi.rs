//! The MPI implementations, and how each builds and launches a program.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cmd;
use crate::command::Cmd;
use crate::host::need_program;
use crate::prerequisite::need;
use crate::product::Route;
use crate::rig::Rig;

/// An installation of MPI. A test that uses a missing one is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// The distribution's Open MPI.
    OpenMpi,
    /// The distribution's MPICH.
    Mpich,
    /// The distribution's MPICH, linked statically.
    StaticMpich,
    /// Open MPI 5, in a prefix of its own.
    OpenMpi5,
    /// MPICH 5, in a prefix of its own.
    Mpich5,
    /// MPICH 5, through the standard ABI of MPI 5.
    Mpich5Abi,
    /// Intel's runtime, which runs programs built for MPICH.
    Intel,
}

/// Both of the distribution's MPIs, each by both routes.
pub fn each_mpi_and_route() -> impl Iterator<Item = (Mpi, Route)> {
    Mpi::BOTH.into_iter().flat_map(|mpi| Route::BOTH.map(|route| (mpi, route)))
}

impl Display for Mpi {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::OpenMpi => "openmpi",
            Self::Mpich => "mpich",
            Self::StaticMpich => "static_mpich",
            Self::OpenMpi5 => "openmpi5",
            Self::Mpich5 => "mpich5",
            Self::Mpich5Abi => "mpich5_standard_abi",
            Self::Intel => "intel",
        })
    }
}

impl Mpi {
    /// The two implementations that every feature is tested on.
    pub const BOTH: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    /// The path of one of the distribution's libraries.
    pub fn system_library(name: &str) -> Result<PathBuf> {
        let path = PathBuf::from(format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH));
        need(path.exists(), path.display())?;
        Ok(path)
    }

    /// The installation's library directory, if it is outside the loader's default path.
    pub fn libraries(self) -> Option<PathBuf> {
        Some(self.prefix()?.join("lib"))
    }

    fn prefix(self) -> Option<PathBuf> {
        let name = match self {
            Self::OpenMpi | Self::Mpich | Self::StaticMpich => return None,
            Self::OpenMpi5 => "openmpi5",
            Self::Mpich5 | Self::Mpich5Abi => "mpich5",
            Self::Intel => "intel",
        };
        let usual = || std::env::home_dir().unwrap_or_default().join(".cache/lockstep/mpi");
        let prefixes = std::env::var_os("LOCKSTEP_TEST_MPI_PREFIXES");
        Some(prefixes.map_or_else(usual, PathBuf::from).join(name))
    }

    /// One of the installation's programs, such as `mpirun`.
    pub fn tool(self, name: &str) -> Result<Cmd> {
        let path = match self.prefix() {
            Some(prefix) => prefix.join("bin").join(name),
            None if self == Self::OpenMpi => need_program(&format!("{name}.openmpi"))?,
            None => need_program(&format!("{name}.mpich"))?,
        };
        need(path.exists(), path.display())?;
        Ok(cmd![path.display()])
    }

    /// Builds a program from `tests/programs`, and returns its path.
    pub fn compile(self, rig: &Rig, source: &str, flags: &[&str]) -> Result<String> {
        let (wrapper, compiler) = match Path::new(source).extension().and_then(|e| e.to_str()) {
            Some("cpp") => ("mpicxx", "g++"),
            Some("F90") => ("mpifort", "gfortran"),
            _ => ("mpicc", "gcc"),
        };
        need_program(compiler)?;
        let mut all_flags = [flags, &["-pthread"]].concat();
        let wrapper = match self {
            Self::Intel => return Self::Mpich.compile(rig, source, flags),
            Self::StaticMpich => {
                Self::system_library("libmpich.a")?;
                all_flags.extend(["-l:libmpich.a", "-lhwloc", "-lucp", "-lucs", "-lm"]);
                self.tool(wrapper)?.arg("-Wl,--as-needed")
            }
            Self::OpenMpi | Self::Mpich => self.tool(wrapper)?,
            // These wrappers would otherwise call the compiler that built them.
            Self::OpenMpi5 => self.tool(wrapper)?.env("OMPI_CC", compiler),
            Self::Mpich5 => self.tool(wrapper)?.env("MPICH_CC", compiler),
            Self::Mpich5Abi => self.tool("mpicc_abi")?.env("MPICH_CC", compiler),
        };
        rig.compile(wrapper, source, &all_flags)
    }

    /// The launcher command for two ranks. The caller appends the program.
    pub fn launcher(self, rig: &Rig) -> Result<Cmd> {
        self.launcher_of(rig, 2)
    }

    /// Like [`launcher`](Self::launcher), for any number of ranks.
    pub fn launcher_of(self, rig: &Rig, ranks: u32) -> Result<Cmd> {
        let mut launcher = self.tool(if self == Self::Intel { "mpiexec" } else { "mpirun" })?;
        if matches!(self, Self::OpenMpi | Self::OpenMpi5) {
            launcher = launcher.args(["--allow-run-as-root", "--oversubscribe"]);
            // Otherwise Open MPI tries the machine's network interfaces, and warns about unusual
            // ones.
            launcher = launcher.args(["--mca", "btl", "self,vader"]);
        }
        Ok(self.with_libraries(rig, launcher)?.arg("-n").arg(ranks))
    }

    /// Makes a command, and what it starts, find this installation's libraries.
    pub fn with_libraries(self, rig: &Rig, mut launcher: Cmd) -> Result<Cmd> {
        if let Some(libraries) = self.libraries() {
            let mut search = libraries.display().to_string();
            if self == Self::Intel {
                let alias = rig.path("libmpich.so.12");
                if !alias.exists() {
                    std::os::unix::fs::symlink(libraries.join("libmpi.so.12"), alias)?;
                }
                search = format!("{}:{search}", rig.path("").display());
                launcher = launcher.env("I_MPI_FABRICS", "shm");
            }
            launcher = launcher.env("LD_LIBRARY_PATH", search);
        }
        Ok(launcher)
    }
}

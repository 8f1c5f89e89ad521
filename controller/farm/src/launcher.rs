//! Tells an `mpirun` what to start, in its own dialect.
//!
//! A launcher is told its hosts and to bind nothing: side by side, launchers would all bind from
//! the first core. Each rank pins itself instead.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use lockstep_agent::keeper::NO_BINDING;
use serde::{Deserialize, Serialize};

use crate::mpirun::{Dialect, LinkedMpi, Mpirun, find_program};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launcher {
    #[serde(flatten)]
    mpirun: Mpirun,
    flags: Vec<String>,
    /// The MPI library that the program is linked to.
    mpi: Option<PathBuf>,
}

/// One use of a launcher.
pub struct Launch<'a> {
    /// Each node with its number of ranks.
    pub hosts: &'a [(String, u32)],
    /// What reaches them, if there are several.
    pub rsh: &'a str,
    /// A short private directory. Launchers that share one race to make and remove it.
    pub scratch: &'a Path,
    /// Whether ranks may share cores.
    pub is_crowded: bool,
    /// The variables that ranks on other nodes need.
    pub exported: &'a [OsString],
}

impl Launcher {
    /// The `chosen` program with its flags, or else the one that suits the library `mpi`.
    pub fn find(chosen: Option<&str>, mpi: Option<&LinkedMpi>) -> Result<Self> {
        let mut words = chosen.unwrap_or_default().split_whitespace();
        let mpirun = match words.next() {
            Some(name) => Mpirun::named(name.as_ref())?,
            None => Mpirun::suiting(mpi)?,
        };
        let mpi = mpi.and_then(|mpi| mpi.path.clone());
        Ok(Self { mpirun, flags: words.map(Into::into).collect(), mpi })
    }

    /// What a rank that is linked to no MPI should try to load.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let usual: &[&str] = match self.mpirun.dialect {
            Dialect::Hydra => &["libmpich.so.12", "libmpi.so.12"],
            Dialect::OpenMpi4 | Dialect::OpenMpi5 => &["libmpi.so.40"],
        };
        self.mpi.clone().map_or_else(|| usual.iter().map(Into::into).collect(), |mpi| vec![mpi])
    }

    /// The words that go before a program's.
    pub fn words(&self, launch: &Launch) -> io::Result<Vec<OsString>> {
        let ranks: u32 = launch.hosts.iter().map(|(_, ranks)| ranks).sum();
        let spans = launch.hosts.len() > 1;
        let host = |(name, ranks): &(String, u32)| {
            format!("{}:{ranks}", if spans { name } else { "localhost" })
        };
        let hosts = launch.hosts.iter().map(host).collect::<Vec<_>>().join(",");
        // Hydra does not search for it.
        let rsh = find_program(launch.rsh.as_ref(), "".as_ref()).unwrap_or(launch.rsh.into());
        let rsh = rsh.to_string_lossy();
        let mut words: Vec<OsString> = vec![self.mpirun.path.clone().into()];
        let mut add = |more: &[&str]| words.extend(more.iter().map(Into::into));
        add(&self.flags.iter().map(String::as_str).collect::<Vec<_>>());
        add(&["-n", &ranks.to_string()]);

        // Left to itself in a batch job, a launcher would take the job's nodes and call `srun`.
        if self.mpirun.is_hydra() {
            // Intel's takes the numbers of ranks only from a file.
            let file = launch.scratch.join("hosts");
            std::fs::write(&file, hosts.replace(',', "\n") + "\n")?;
            add(&["-rmk", "user", "-machinefile", &file.to_string_lossy(), "-launcher"]);
            add(&if spans { vec!["ssh", "-launcher-exec", &rsh] } else { vec!["fork"] });
            for (name, value) in NO_BINDING {
                add(&["-genv", name, value]);
            }
            if spans {
                // Hydra would pass on all of this node's variables, its devices' too.
                words.extend(["-genvlist".into(), launch.exported.join(",".as_ref())]);
            }
            return Ok(words);
        }
        let (mca, runtime, plm) = match self.mpirun.dialect {
            Dialect::OpenMpi4 => ("--mca", "orte", "rsh"),
            _ => ("--prtemca", "prte", "ssh"),
        };
        add(&["--host", &hosts, "--map-by", "slot", "--bind-to", "none"]);
        add(&[mca, "ras", "^slurm,tm,pbs,lsf,gridengine", mca, "plm", plm]);
        // It wants its agent to exist even if it has no use for one.
        add(&[mca, &format!("plm_{plm}_agent"), if spans { &rsh } else { "false" }]);
        add(&[mca, &format!("{runtime}_tmpdir_base"), &launch.scratch.to_string_lossy()]);
        add(&[mca, &format!("{runtime}_keep_fqdn_hostnames"), "1"]);
        if launch.is_crowded {
            add(&["--mca", "mpi_yield_when_idle", "1"]);
        }
        if nix::unistd::geteuid().is_root() {
            add(&["--allow-run-as-root"]);
        }
        if spans {
            words.extend(launch.exported.iter().flat_map(|name| ["-x".into(), name.clone()]));
        }
        Ok(words)
    }
}

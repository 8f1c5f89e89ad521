//! Finds the launcher that belongs to a program's MPI library. Under the launcher of another MPI,
//! each rank would quietly run as a world of one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use lockstep_model::Dialect;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use crate::find_program::{find_all, find_program, is_executable, output_of};
use crate::launch_spec::LaunchSpec;
use crate::linked_mpi::LinkedMpi;
use crate::mpirun_options::MpirunOptions;

// The names to try, best first. Debian gives each MPI's launcher a suffix, and gives the plain name
// to only one of them.
const OPEN_MPI_NAMES: &[&str] = &["mpirun", "mpirun.openmpi", "mpiexec"];
const HYDRA_NAMES: &[&str] = &["mpiexec.hydra", "mpiexec.mpich", "mpiexec", "mpirun"];
const ANY_NAMES: &[&str] = &["mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra"];

/// An installed launcher of Open MPI, or of MPICH or a derivative.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mpirun {
    path: PathBuf,
    dialect: Dialect,
    /// The user's own options, which go before ours.
    pub flags: Vec<String>,
}

impl Mpirun {
    /// The launcher that the user named with `--mpirun`.
    pub fn named(name: &OsStr) -> Result<Self> {
        let path = find_program(name, ".".as_ref())
            .with_context(|| format!("--mpirun {}: there is no such program", name.display()))?;
        Self::at(&path).with_context(|| {
            format!("{} is not the launcher of Open MPI, MPICH or Intel MPI", path.display())
        })
    }

    /// The launcher installed with this library, or else one of the same family on the `PATH`.
    /// Without a library, any launcher will do.
    pub fn for_library(mpi: Option<&LinkedMpi>) -> Result<Self> {
        let names = match mpi {
            Some(mpi) if mpi.uses_hydra => HYDRA_NAMES,
            Some(_) => OPEN_MPI_NAMES,
            None => ANY_NAMES,
        };
        let directories = mpi.into_iter().flat_map(LinkedMpi::bin_directories);
        let beside = directories.flat_map(|it| names.iter().map(move |name| it.join(name)));
        let on_path = names.iter().flat_map(|name| find_all(name.as_ref(), ".".as_ref()));
        let mut found = beside.chain(on_path).filter_map(|path| Self::at(&path));
        let suits = |it: &Self| mpi.is_none_or(|mpi| mpi.uses_hydra == it.dialect.is_hydra());
        found.find(suits).with_context(|| {
            format!("found no `{}` that suits the program: name one with --mpirun", names[0])
        })
    }

    fn at(path: &Path) -> Option<Self> {
        // Open MPI takes its installation prefix from this path, and fails if it is `/bin/mpirun`.
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        if !is_executable(&path) {
            return None;
        }
        let dialect = match path.canonicalize().ok()?.file_name()?.to_str() {
            Some("orterun") => Dialect::OpenMpi4,
            Some("mpiexec.hydra") => Dialect::Hydra,
            _ => dialect_of_version(&output_of(&path, "--version".as_ref())?)?,
        };
        Some(Self { path, dialect, flags: Vec::new() })
    }

    /// The dialect in which to write this launcher's rank files. Only they differ between versions
    /// of Hydra, so the launcher is not run to ask until one is needed.
    pub fn rank_file_dialect(&self) -> Dialect {
        let has_rank_map =
            || output_of(&self.path, "-help".as_ref()).is_some_and(|it| it.contains("-rankmap"));
        if self.dialect.is_hydra() && has_rank_map() { Dialect::Hydra5 } else { self.dialect }
    }

    /// The usual sonames of this launcher's MPI library.
    pub fn library_names(&self) -> &'static [&'static str] {
        if self.dialect.is_hydra() {
            &["libmpich.so.12", "libmpi.so.12"]
        } else {
            &["libmpi.so.40"]
        }
    }

    /// The command that carries out `spec`. Any host file or rank file is written now.
    pub fn command(&self, spec: &LaunchSpec) -> Result<Command> {
        let options = MpirunOptions::new(spec, self.dialect, geteuid().is_root());
        if let Some((path, text)) = options.file {
            std::fs::write(&path, text)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let mut command = Command::new(&self.path);
        command.args(&self.flags).args(options.arguments).envs(options.set);
        for name in options.unset {
            command.env_remove(name);
        }
        Ok(command)
    }
}

/// Recognises a launcher by what it prints for `--version`.
fn dialect_of_version(text: &str) -> Option<Dialect> {
    let text = text.to_lowercase();
    let Some((_, rest)) = ["open mpi", "openrte"].iter().find_map(|name| text.split_once(name))
    else {
        return (text.contains("hydra") || text.contains("intel")).then_some(Dialect::Hydra);
    };
    let major = rest.trim_start_matches([')', ' ']).split('.').next()?.parse().unwrap_or(0);
    Some(if major < 5 { Dialect::OpenMpi4 } else { Dialect::OpenMpi5 })
}

/// Whether a process with this name is a launcher, or a launcher's daemon on a node.
pub fn is_launcher_name(name: &str) -> bool {
    const LAUNCHERS: [&str; 11] = [
        "mpirun",
        "mpiexec",
        "orterun",
        "orted",
        "prterun",
        "prte",
        "prted",
        "hydra_pmi_proxy",
        "oshrun",
        "srun",
        "aprun",
    ];
    // Distributions add a suffix, as in `mpirun.openmpi`.
    name.split('.').next().is_some_and(|stem| LAUNCHERS.contains(&stem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_is_known_by_its_version() {
        for (text, dialect) in [
            ("mpirun.openmpi (OpenRTE) 4.1.4\n", Some(Dialect::OpenMpi4)),
            ("mpirun (Open MPI) 5.0.8\n", Some(Dialect::OpenMpi5)),
            ("HYDRA build details:\n", Some(Dialect::Hydra)),
            ("Intel(R) MPI Library for Linux* OS", Some(Dialect::Hydra)),
            ("slurm 22.05.8", None),
        ] {
            assert_eq!(dialect_of_version(text), dialect);
        }
    }

    #[test]
    fn launchers_are_known_with_a_suffix_too() {
        assert!(is_launcher_name("mpirun.openmpi") && is_launcher_name("hydra_pmi_proxy"));
        assert!(!is_launcher_name("mpirunner") && !is_launcher_name("lmp"));
    }
}

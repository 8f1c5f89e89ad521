//! Finds the launcher that belongs to a program's MPI library, for a farm's tasks and for submitted
//! jobs. With another MPI's, each rank would quietly run as a job of one.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

// Best first. Debian gives each MPI's launcher a suffix, and the plain name to one of them.
const OPEN_MPI_NAMES: &[&str] = &["mpirun", "mpirun.openmpi", "mpiexec"];
const HYDRA_NAMES: &[&str] = &["mpiexec.hydra", "mpiexec.mpich", "mpiexec", "mpirun"];
const ANY_NAMES: &[&str] = &["mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra"];

/// The options that a launcher understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    /// Of Open MPI up to version 4.
    OpenMpi4,
    /// Of Open MPI from version 5.
    OpenMpi5,
    /// Of MPICH, Intel MPI and MVAPICH.
    Hydra,
}

impl Dialect {
    fn of(launcher: &Path) -> Option<Self> {
        match launcher.canonicalize().ok()?.file_name()?.to_str() {
            Some("orterun") => Some(Self::OpenMpi4),
            Some("mpiexec.hydra") => Some(Self::Hydra),
            _ => Self::from_version(&output_of(launcher, "--version".as_ref())?),
        }
    }

    fn from_version(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let Some((_, rest)) = ["open mpi", "openrte"].iter().find_map(|name| text.split_once(name))
        else {
            return (text.contains("hydra") || text.contains("intel")).then_some(Self::Hydra);
        };
        let major = rest.trim_start_matches([')', ' ']).split('.').next()?.parse().unwrap_or(0);
        Some(if major < 5 { Self::OpenMpi4 } else { Self::OpenMpi5 })
    }
}

/// The MPI library that a program is linked to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkedMpi {
    uses_hydra: bool,
    /// `None` if the dynamic linker does not find it.
    pub path: Option<PathBuf>,
}

impl LinkedMpi {
    /// Asks the dynamic linker, since only it knows all the places that it searches.
    pub fn of(program: &Path) -> Option<Self> {
        Self::among(&output_of("ldd".as_ref(), program.as_os_str())?)
    }

    fn among(listing: &str) -> Option<Self> {
        let libraries = listing.lines().filter_map(|line| {
            let (name, place) = line.trim().split_once(" => ")?;
            let (stem, version) = name.split_once(".so")?;
            Some((stem, version, place))
        });
        let is_open_mpi_6 = libraries.clone().any(|(stem, ..)| stem == "libopen_mpi");
        let of_mpi = libraries.filter_map(|(stem, version, place)| {
            // MPICH's kin have kept version 12 since 2013, and Open MPI's 12 is older.
            let is_12 = version.starts_with(".12");
            let (uses_hydra, is_guess) = match stem {
                "libmpi" | "libmpi_ibm" => (is_12, false),
                "libmpich" => (true, false),
                "libmpi_abi" => (!is_open_mpi_6, false),
                // Cray names its MPICH after a compiler, as in `libmpi_gnu_123`. A binding of
                // another MPI can look the same, but then that MPI's own library is there too.
                _ if stem.starts_with("libmpi_") && is_12 => (true, true),
                _ if stem.starts_with("libmpich_") => (true, true),
                _ => return None,
            };
            let path = place.rsplit_once(" (").map(|(path, _)| path.into());
            Some((is_guess, Self { uses_hydra, path }))
        });
        of_mpi.min_by_key(|&(is_guess, _)| is_guess).map(|(_, mpi)| mpi)
    }

    /// Where the programs of its installation may be.
    fn directories(&self) -> Vec<PathBuf> {
        let real = self.path.as_ref().and_then(|path| path.canonicalize().ok());
        let prefixes = real.iter().flat_map(|library| library.ancestors().skip(2).take(2));
        prefixes.map(|prefix| prefix.join("bin")).collect()
    }
}

/// A program that starts ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mpirun {
    /// Where it is.
    pub path: PathBuf,
    /// How to speak to it.
    pub dialect: Dialect,
}

impl Mpirun {
    /// The one that the user has named.
    pub fn named(name: &OsStr) -> Result<Self> {
        let path = find_program(name, ".".as_ref())
            .with_context(|| format!("--mpirun {}: there is no such program", name.display()))?;
        Self::at(&path).with_context(|| {
            format!("{} is not the launcher of Open MPI, MPICH or Intel MPI", path.display())
        })
    }

    /// One beside the library, or else one of its kind on the `PATH`. Any suits no library.
    pub fn suiting(mpi: Option<&LinkedMpi>) -> Result<Self> {
        let names = match mpi {
            Some(mpi) if mpi.uses_hydra => HYDRA_NAMES,
            Some(_) => OPEN_MPI_NAMES,
            None => ANY_NAMES,
        };
        let directories = mpi.into_iter().flat_map(LinkedMpi::directories);
        let beside = directories.flat_map(|it| names.iter().map(move |name| it.join(name)));
        let on_path = names.iter().flat_map(|name| programs(name.as_ref(), ".".as_ref()));
        let mut found = beside.chain(on_path).filter_map(|path| Self::at(&path));
        let suits = |it: &Self| mpi.is_none_or(|mpi| mpi.uses_hydra == it.is_hydra());
        found.find(suits).with_context(|| {
            format!("found no `{}` that suits the program: name one with --mpirun", names[0])
        })
    }

    fn at(path: &Path) -> Option<Self> {
        // Open MPI takes its prefix from this path, and refuses that of `/bin/mpirun`.
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        Some(Self { dialect: is_executable(&path).then(|| Dialect::of(&path))??, path })
    }

    /// Whether it is of MPICH or its kin.
    pub fn is_hydra(&self) -> bool {
        self.dialect == Dialect::Hydra
    }

    /// Whether it is a Hydra that has `-rankmap`.
    pub fn takes_rank_map(&self) -> bool {
        output_of(&self.path, "-help".as_ref()).is_some_and(|help| help.contains("-rankmap"))
    }
}

/// Looks a program up as a shell in `directory` would.
pub fn find_program(name: &OsStr, directory: &Path) -> Option<PathBuf> {
    programs(name, directory).next()
}

/// Every executable that a name may stand for, in order.
fn programs(name: &OsStr, directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let places = match name.as_encoded_bytes().contains(&b'/') {
        true => vec![directory.join(name)],
        false => std::env::split_paths(&search).map(|it| directory.join(it).join(name)).collect(),
    };
    places.into_iter().filter(|path| is_executable(path))
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn output_of(program: &Path, argument: &OsStr) -> Option<String> {
    let mut command = Command::new(program);
    command.arg(argument).env_remove("LD_PRELOAD").stdin(Stdio::null());
    Some(String::from_utf8_lossy(&command.output().ok()?.stdout).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_is_known_by_its_version() {
        let cases = [
            ("mpirun.openmpi (OpenRTE) 4.1.4\n", Some(Dialect::OpenMpi4)),
            ("mpirun (Open MPI) 5.0.8\n", Some(Dialect::OpenMpi5)),
            ("HYDRA build details:\n", Some(Dialect::Hydra)),
            ("Intel(R) MPI Library for Linux* OS", Some(Dialect::Hydra)),
            ("slurm 22.05.8", None),
        ];
        cases.iter().for_each(|&(text, dialect)| assert_eq!(Dialect::from_version(text), dialect));
    }

    #[test]
    fn the_mpi_library_is_told_from_its_bindings() {
        let found = |line: &str| {
            let listing = format!("\tlibmpi_cxx.so.40 => /a/libmpi_cxx.so.40 (0x1)\n\t{line}\n");
            LinkedMpi::among(&listing).map(|mpi| (mpi.uses_hydra, mpi.path))
        };
        assert_eq!(
            found("libmpi.so.40 => /my mpi/a (0x2)"),
            Some((false, Some("/my mpi/a".into())))
        );
        assert_eq!(found("libmpi.so.12 => /a (0x2)"), Some((true, Some("/a".into()))));
        assert_eq!(found("libmpich.so.12 => not found"), Some((true, None)));
        for cray in ["libmpi_gnu_123.so.12", "libmpi_cray.so.12", "libmpich_gnu_82.so.3"] {
            let lines = format!("libmpi_gtl_cuda.so.0 => /b (0x3)\n{cray} => /a (0x2)");
            assert_eq!(found(&lines), Some((true, Some("/a".into()))), "{cray}");
        }
        let old_binding = "libmpi_mpifh.so.12 => /b (0x3)\nlibmpi.so.20 => /a (0x2)";
        assert_eq!(found(old_binding), Some((false, Some("/a".into()))));
        let open_mpi_6 = "libmpi_abi.so.1 => /a (0x2)\nlibopen_mpi.so.0 => /b (0x3)";
        assert_eq!(found(open_mpi_6), Some((false, Some("/a".into()))));
        assert_eq!(found("libc.so.6 => /lib/libc.so.6 (0x7f)"), None);
    }
}

//! Finds out which MPI library a program is linked to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::find_program::{find_program, output_of};

/// The MPI library that a program is linked to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkedMpi {
    /// Whether the library is MPICH or derived from it. Otherwise it is Open MPI.
    pub(crate) uses_hydra: bool,
    /// The library's file, or `None` if the dynamic linker does not find it.
    pub path: Option<PathBuf>,
}

impl LinkedMpi {
    /// Runs `ldd`, since only the dynamic linker knows all the directories that it searches.
    pub fn of(program: &Path) -> Option<Self> {
        Self::from_ldd(&output_of("ldd".as_ref(), program.as_os_str())?)
    }

    /// The library of the first word of a command that names an MPI program. Words before that
    /// one may be wrappers, such as `env` or `valgrind`, and their options.
    pub fn of_command(command: &[OsString]) -> Option<Self> {
        const MAX_WORDS: usize = 16;
        let mut words = command.iter().take(MAX_WORDS);
        words.find_map(|word| Self::of(&find_program(word, ".".as_ref())?))
    }

    fn from_ldd(listing: &str) -> Option<Self> {
        let libraries = listing.lines().filter_map(|line| {
            let (name, place) = line.trim().split_once(" => ")?;
            let (stem, version) = name.split_once(".so")?;
            Some((stem, version, place))
        });
        let is_open_mpi_6 = libraries.clone().any(|(stem, ..)| stem == "libopen_mpi");
        let of_mpi = libraries.filter_map(|(stem, version, place)| {
            // MPICH and its derivatives have kept the soname version 12 since 2013. We assume that
            // nobody still runs the old Open MPI that had the same number.
            let is_12 = version.starts_with(".12");
            let (uses_hydra, is_guess) = match stem {
                "libmpi" | "libmpi_ibm" => (is_12, false),
                "libmpich" => (true, false),
                "libmpi_abi" => (!is_open_mpi_6, false),
                // Cray names its MPICH after a compiler, as in `libmpi_gnu_123`. Another MPI's
                // language binding can look the same, but then its `libmpi` is listed too, and wins.
                _ if stem.starts_with("libmpi_") && is_12 => (true, true),
                _ if stem.starts_with("libmpich_") => (true, true),
                _ => return None,
            };
            let path = place.rsplit_once(" (").map(|(path, _)| path.into());
            Some((is_guess, Self { uses_hydra, path }))
        });
        of_mpi.min_by_key(|&(is_guess, _)| is_guess).map(|(_, mpi)| mpi)
    }

    /// The directories that may hold the programs installed with this library.
    pub(crate) fn bin_directories(&self) -> Vec<PathBuf> {
        let real = self.path.as_ref().and_then(|path| path.canonicalize().ok());
        let prefixes = real.iter().flat_map(|library| library.ancestors().skip(2).take(2));
        prefixes.map(|prefix| prefix.join("bin")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mpi_library_is_told_from_its_bindings() {
        let found = |line: &str| {
            let listing = format!("\tlibmpi_cxx.so.40 => /a/libmpi_cxx.so.40 (0x1)\n\t{line}\n");
            LinkedMpi::from_ldd(&listing).map(|mpi| (mpi.uses_hydra, mpi.path))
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

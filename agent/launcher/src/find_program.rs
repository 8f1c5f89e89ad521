//! Finds programs on the `PATH`, and reads their output.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{AccessFlags, access};

/// Looks a program up as a shell in `directory` would.
pub fn find_program(name: &OsStr, directory: &Path) -> Option<PathBuf> {
    find_all(name, directory).next()
}

/// Every executable that a name may stand for, in the order of the `PATH`.
pub(crate) fn find_all(name: &OsStr, directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let places = match name.as_encoded_bytes().contains(&b'/') {
        true => vec![directory.join(name)],
        false => std::env::split_paths(&search).map(|it| directory.join(it).join(name)).collect(),
    };
    places.into_iter().filter(|path| is_executable(path))
}

/// Whether `path` is a file that this user may execute.
pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// Runs a program with one argument, and returns its standard output.
pub(crate) fn output_of(program: &Path, argument: &OsStr) -> Option<String> {
    let mut command = Command::new(program);
    command.arg(argument).env_remove("LD_PRELOAD").stdin(Stdio::null());
    Some(String::from_utf8_lossy(&command.output().ok()?.stdout).into())
}

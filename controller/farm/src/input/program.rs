//! Checks the program before anything runs: that it exists, which mode suits it, and which MPI
//! library it uses.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};
use lockstep_launcher::{LinkedMpi, find_program, is_executable};
use lockstep_text::shell::{is_plain, quote};

use super::arguments::{self, ArgumentSyntax};
use crate::options::FarmMode;

pub struct TaskProgram {
    pub mode: FarmMode,
    /// The program as shell text, or in split mode the library's path.
    pub text: String,
    /// The MPI library that the program is linked to, if any.
    pub mpi: Option<LinkedMpi>,
}

impl TaskProgram {
    pub fn examine(given: &str, mode: Option<FarmMode>) -> Result<Self> {
        ensure!(
            given != "--static_scheduled_main",
            "nothing can be linked into Lockstep: build the function as a shared library"
        );
        let (path, first) = (Path::new(given), given.split_whitespace().next().unwrap_or_default());
        ensure!(!first.is_empty(), "the program's name is empty");
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_library = name.ends_with(".so") || name.contains(".so.");
        if mode == Some(FarmMode::Split) || mode.is_none() && is_library {
            ensure!(is_elf(path), "split mode needs a shared library, and {given:?} is not one");
            let path = std::path::absolute(path)?;
            let text = path.to_string_lossy().into_owned();
            return Ok(Self { mode: FarmMode::Split, text, mpi: LinkedMpi::of(&path) });
        }

        let (text, file) = if given.contains('/') && path.exists() {
            (quote(given), Some(path.to_owned()))
        } else if !is_plain(first) || first.contains('=') {
            (given.into(), None)
        } else if first.contains('/') {
            (given.into(), Some(first.into()))
        } else if let Some(found) = find_program(first.as_ref(), ".".as_ref()) {
            (given.into(), Some(found))
        } else if is_shell_builtin(first) {
            (given.into(), None)
        } else {
            ensure!(Path::new(first).is_file(), "cannot run {first:?}: command not found");
            (format!("./{}", given.trim_start()), Some(Path::new(".").join(first)))
        };
        let has_comment = arguments::normalise(&text, ArgumentSyntax::Shell, &mut String::new())
            .map_err(|cause| anyhow!("cannot run {given:?}: {cause}"))?;
        ensure!(
            !has_comment,
            "cannot run {given:?}: its # would make a comment of every task's arguments"
        );
        if let Some(file) = &file {
            ensure!(file.exists(), "cannot run {file:?}: not found");
            ensure!(is_executable(file), "cannot run {file:?}: it is not an executable file");
        }
        let file = file.filter(|file| mode.is_none_or(FarmMode::uses_mpi) && is_elf(file));
        let mpi = file.as_deref().and_then(LinkedMpi::of);
        let usual = if mpi.is_some() { FarmMode::Mpi } else { FarmMode::Fork };
        Ok(Self { mode: mode.unwrap_or(usual), text, mpi })
    }
}

fn is_shell_builtin(word: &str) -> bool {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "command -v -- \"$1\"", "sh", word]);
    shell.output().is_ok_and(|output| output.status.success())
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_cannot_run_is_refused() {
        for good in ["sh", "/bin/sh -e", "exit", "X=1 env", "$SHELL"] {
            assert_eq!(TaskProgram::examine(good, None).unwrap().mode, FarmMode::Fork, "{good}");
        }
        for bad in
            ["", "no-such-program", "./no-such-program -v", "/etc", "/etc/passwd", "x.so", "sh &"]
        {
            assert!(TaskProgram::examine(bad, None).is_err(), "{bad}");
        }
    }
}

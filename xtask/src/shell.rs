//! Running commands, with errors that say which one failed.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::host;

/// Ways to run a command that treat a non-zero exit as an error.
pub trait RunCommand {
    /// Runs the command with this process's standard streams.
    fn run(&mut self) -> Result<()>;
    /// Runs the command and returns its trimmed standard output. Standard error is shown only on
    /// failure.
    fn read(&mut self) -> Result<String>;
}

impl RunCommand for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", display(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", display(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start `{}`", display(self)))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let status = output.status;
        ensure!(status.success(), "`{}` failed ({status})\n{}", display(self), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// The command line, as it would be typed into a shell.
pub fn display(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| quote(&word.to_string_lossy())).collect::<Vec<_>>().join(" ")
}

/// Quotes `word` for a POSIX shell.
pub fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// A command for the cargo that started xtask, run in the root of the repository.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(host::repository());
    // Remove the variables that `cargo run` set for xtask. Build scripts that depend on them would
    // be run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs the rustc that cargo uses, and returns its output.
pub fn rustc(arguments: &[&str]) -> Result<String> {
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into())).args(arguments).read()
}

/// Prints the name of the next step.
pub fn step(what: impl std::fmt::Display) {
    eprintln!("==> {what}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_quoted_words_back_unchanged() {
        for word in ["plain", "", "two words", "it's", "$HOME `id` \\ \"*\"", "a\nb"] {
            let script = format!("printf '[%s]' {}", quote(word));
            let echoed = Command::new("sh").args(["-c", &script]).read().unwrap();
            assert_eq!(echoed, format!("[{word}]"));
        }
    }

    #[test]
    fn a_failure_names_the_command_and_repeats_its_complaint() {
        let error =
            Command::new("sh").args(["-c", "echo $0 >&2; exit 3", "no"]).read().unwrap_err();
        assert_eq!(
            error.to_string(),
            "`sh -c 'echo $0 >&2; exit 3' no` failed (exit status: 3)\nno"
        );
    }
}

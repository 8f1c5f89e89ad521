//! A job's command, in the forms needed to execute it and to show it.

use std::ffi::OsString;
use std::fmt;

use lockstep_text::shell::quote;

/// The command that starts a job.
pub enum JobCommand {
    /// A program and its arguments.
    Words(Vec<OsString>),
    /// A command line for `sh -c`.
    Shell(OsString),
}

impl JobCommand {
    /// The program to execute, and its arguments.
    pub fn to_exec(&self) -> (OsString, Vec<OsString>) {
        match self {
            Self::Words(words) => {
                let mut words = words.iter().cloned();
                (words.next().unwrap_or_default(), words.collect())
            }
            Self::Shell(line) => ("/bin/sh".into(), vec!["-c".into(), line.clone()]),
        }
    }

    /// The first program's name, without its directory.
    pub fn base_name(&self) -> String {
        let program = match self {
            Self::Words(_) => self.to_exec().0.to_string_lossy().into_owned(),
            Self::Shell(line) => {
                let line = line.to_string_lossy();
                let mut words =
                    line.split(|c: char| c.is_whitespace() || ";&|(){}<>'\"".contains(c));
                let is_program = |word: &&str| !matches!(*word, "" | "exec") && !word.contains('=');
                words.find(is_program).unwrap_or("sh").to_owned()
            }
        };
        program.rsplit('/').next().unwrap_or_default().to_owned()
    }
}

/// Formats the command as a line that a shell would run to the same effect.
impl fmt::Display for JobCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Words(words) => {
                let quoted: Vec<String> =
                    words.iter().map(|w| quote(&w.to_string_lossy())).collect();
                f.write_str(&quoted.join(" "))
            }
            Self::Shell(line) => f.write_str(&line.to_string_lossy()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_where_a_shell_would_need_it() {
        let command = JobCommand::Words(["./my app", "-n", "", "it's"].map(OsString::from).into());
        assert_eq!(command.to_string(), r"'./my app' -n '' 'it'\''s'");
        assert_eq!(command.base_name(), "my app");
    }

    #[test]
    fn a_shell_line_is_named_after_its_first_program() {
        assert_eq!(JobCommand::Shell(" A=1 exec /bin/sleep 3; x".into()).base_name(), "sleep");
    }
}

//! Runs a line of shell text, without starting a shell where that makes no difference.

use std::ffi::OsString;
use std::process::Command;

use lockstep_text::shell::is_plain;

/// The commands that run `line` after the words of `prefix`, to be tried in order. A line with
/// nothing to expand is first tried directly, which saves starting a shell. That fails for a
/// builtin or an assignment, and then `/bin/sh` runs the line.
pub fn commands(prefix: &[OsString], line: &str) -> impl Iterator<Item = Command> {
    let direct = line.split(' ').all(is_plain).then(|| {
        let words = line.split_ascii_whitespace().map(OsString::from);
        let mut words = prefix.iter().cloned().chain(words);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        command
    });
    direct.into_iter().chain(std::iter::once_with(move || {
        let script = if prefix.is_empty() { line.into() } else { format!("\"$@\" {line}") };
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &script, "sh"]).args(prefix);
        command
    }))
}

#[cfg(test)]
mod tests {
    use lockstep_text::shell::quote;

    use super::*;

    fn outputs(prefix: &[&str], line: &str) -> Vec<String> {
        let prefix: Vec<OsString> = prefix.iter().map(Into::into).collect();
        let ran = commands(&prefix, line).filter_map(|mut command| command.output().ok());
        ran.map(|output| String::from_utf8(output.stdout).unwrap()).collect()
    }

    #[test]
    fn a_plain_line_runs_the_same_with_and_without_a_shell() {
        assert_eq!(outputs(&["printf", "[%s] "], "a=1 é.fa"), ["[a=1] [é.fa] "; 2]);
    }

    #[test]
    fn the_line_is_expanded_and_the_prefix_is_not() {
        assert_eq!(outputs(&["echo", "$((1+1))"], "$((1+2))"), ["$((1+1)) 3\n"]);
        assert_eq!(outputs(&[], &format!("echo {}", quote("it's $x"))), ["it's $x\n"]);
        assert_eq!(outputs(&[], "X=1 printenv X"), ["1\n"]);
    }
}

//! Writes the bash script that runs the site's bootstrap commands and then executes the pilot. Pure.

use std::fmt::{Display, Write};

use anyhow::{Result, anyhow};
use lockstep_config::{PathPiece, SiteSettings, pieces};
use lockstep_text::shell;

use super::own_program::SESSION_COMMAND;
use super::spec::PilotSpec;
use crate::exit::OWN_FAILURE;

/// Quotes text as one word of a shell script.
pub fn word(text: impl Display) -> String {
    shell::quote(&text.to_string())
}

/// Quotes each word, and joins them into a command.
pub fn line(words: impl IntoIterator<Item = impl Display>) -> String {
    words.into_iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Quotes a path from the settings as one word, leaving its variables for the shell to expand.
pub fn path(path: &str) -> Result<String> {
    let piece = |piece| match piece {
        PathPiece::Text(text) => word(text),
        PathPiece::Variable(name) => format!("\"${{{name}:?}}\""),
    };
    Ok(pieces(path).map_err(|cause| anyhow!(cause))?.into_iter().map(piece).collect())
}

/// The whole script. `program` is the path of `lockstep`, already quoted.
pub(super) fn of(
    program: &str,
    spec: &PilotSpec,
    settings: &SiteSettings,
    exports: &[(&str, String)],
) -> Result<String> {
    let mut script = String::from("#!/bin/bash\n");
    for command in settings.bootstrap_commands() {
        let message = word(format_args!("lockstep: this bootstrap command failed: {command}"));
        let command = word(command);
        writeln!(script, "eval {command} || {{ echo {message} >&2; exit {OWN_FAILURE}; }}")?;
    }
    for (name, value) in exports {
        writeln!(script, "export {name}={}", word(value))?;
    }
    write!(script, "exec {program} {SESSION_COMMAND}")?;
    for document in settings.frozen() {
        write!(script, " \\\n  --document {}", word(String::from_utf8_lossy(&document.bytes)))?;
    }
    let times = [("time", spec.time), ("margin", Some(spec.margin)), ("idle", spec.idle)];
    let times = times.map(|(flag, time)| Some(format!("--{flag}={}s", time?.as_secs_f64())));
    let dir = spec.dir.as_ref().map(|dir| format!("--dir={dir}"));
    let flags = line(times.into_iter().chain([dir]).flatten());
    writeln!(script, " \\\n  {flags} -- {}", line(&spec.work))?;
    Ok(script)
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use lockstep_config::{ConfigChoice, ConfigDocument, SiteCatalog};

    use super::*;

    fn run(commands: &str, work: &str) -> (Option<i32>, String) {
        let bytes =
            format!(r#"{{"x": {{"bootstrap": {{"pre_bootstrap_0": {commands}}}}}}}"#).into();
        let catalog =
            SiteCatalog::shipped().with(vec![ConfigDocument { name: "x".into(), bytes }]).unwrap();
        let settings = catalog.resolve(&ConfigChoice::default().site("x")).unwrap();
        let (margin, work) = (Duration::from_secs(1), vec![work.into()]);
        let spec = PilotSpec { time: None, margin, idle: None, dir: None, work };
        let program = format!("printf '%s|' \"$KEPT\" {}", path("$BASE/a b").unwrap());
        let script = of(&program, &spec, &settings, &[("KEPT", "$(id)'".into())]).unwrap();
        let output = Command::new("bash").args(["-c", &script]).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    }

    #[test]
    fn users_text_stays_text() {
        let (code, output) = run(r#"["BASE='/x  *' # a comment"]"#, "it's `id`\n$HOME");
        assert_eq!(code, Some(0));
        assert!(output.starts_with("$(id)'|/x  */a b|"), "{output}");
        assert!(output.ends_with("|--margin=1s|--|it's `id`\n$HOME|"), "{output}");
    }

    #[test]
    fn a_failed_command_ends_the_script() {
        assert_eq!(run(r#"["echo one", "false", "echo two"]"#, ""), (Some(125), "one\n".into()));
    }
}

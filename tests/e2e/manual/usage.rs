//! Checks the command lines in the manual and in `--help` with the programs' own parsers.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Cmd, Products, Rig};

use super::page::{ManualPage, PageSection};

const OPERATORS: [&str; 10] = ["|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"];

/// What a command prints for `--help`.
pub struct Help {
    /// The command's words, such as `lockstep` and `run`.
    pub command: Vec<String>,
    pub text: String,
}

impl Display for Help {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`{}`", self.command.join(" "))
    }
}

impl Help {
    /// The help of both programs and of every subcommand.
    pub fn all(rig: &Rig) -> Result<Vec<Self>> {
        let of = |command: &[&str]| {
            let command: Vec<String> = command.iter().map(|&word| word.into()).collect();
            let words = [&command[1..], &["--help".to_owned()]].concat();
            let help = program(&command[0], &words)?.env("COLUMNS", 100);
            anyhow::Ok(Self { command, text: rig.run(&help)?.succeeded()?.stdout })
        };
        let top = of(&["lockstep"])?;
        let names = top.paragraph("Commands").filter_map(|line| line.split_whitespace().next());
        let names = names.filter(|&name| name != "help");
        let mut all = names.map(|name| of(&["lockstep", name])).collect::<Result<Vec<_>>>()?;
        ensure!(!all.is_empty(), "no commands in {}", top.text);
        all.extend([top, of(&["node-agent"])?]);
        Ok(all)
    }

    /// The flags that the help lists, long and short.
    pub fn flags(&self) -> impl Iterator<Item = &str> {
        let is_entry = |line: &&str| line.starts_with("  -") || line.starts_with("      --");
        let entries = self.text.lines().filter(is_entry);
        let names = entries.filter_map(|line| line.trim().split("  ").next());
        names.flat_map(|names| names.split([' ', ','])).filter(|word| word.starts_with('-'))
    }

    fn paragraph(&self, title: &str) -> impl Iterator<Item = &str> {
        let lines = self.text.lines().skip_while(move |line| !line.starts_with(title));
        lines.skip(1).take_while(|line| !line.is_empty())
    }
}

/// A command that runs `lockstep` or `node-agent`. `words` must not be empty.
fn program(name: &str, words: &[String]) -> Result<Cmd> {
    let products = Products::built()?;
    Ok(match name {
        "lockstep" => products.lockstep(&words[0]).args(&words[1..]),
        _ => products.node_agent().args(words),
    })
}

/// Fails with every fault, one on each line.
pub fn ensure_none(faults: &[String]) -> Result<()> {
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

pub fn every_help_has_an_example(rig: &Rig) -> Result<()> {
    let helps = Help::all(rig)?;
    let mut faults = Vec::new();
    for help in &helps {
        let mut shows_itself = false;
        for line in help.paragraph("Example") {
            let calls = calls(line, &helps);
            if calls.is_empty() {
                faults.push(format!("an example of {help} is no command, or was wrapped: {line}"));
            }
            for call in calls {
                shows_itself |= call.starts_with(&help.command);
                faults.extend(refusal(rig, call, false)?.map(|why| format!("{line}: {why}")));
            }
        }
        if !shows_itself {
            faults.push(format!("{help} has no example"));
        }
    }
    ensure_none(&faults)
}

/// Also prints the blocks that are only parsed and never run.
pub fn every_command_line_parses(rig: &Rig) -> Result<()> {
    let (helps, mut found) = (Help::all(rig)?, BTreeMap::new());
    for page in ManualPage::all()? {
        let mut add = |line: &str, is_inline: bool| {
            let calls = calls(line, &helps).into_iter();
            found.extend(calls.map(|call| ((call, is_inline), page.path.clone())));
        };
        for block in &page.blocks {
            for line in block.commands.replace("\\\n", " ").lines() {
                add(line, false);
            }
            if let Some(reason) = &block.not_run {
                println!("{}:{} is not run: {reason}", page.path, block.line);
            }
        }
        for span in page.sections.iter().flat_map(PageSection::spans) {
            // Prose may leave the program's name out, as in `serve --listen`.
            let is_short = span.split_once(" -").is_some_and(|it| is_subcommand(it.0, &helps));
            add(&if is_short { format!("lockstep {span}") } else { span }, true);
        }
    }
    ensure!(!found.is_empty(), "no command line was found");
    let mut faults = Vec::new();
    for ((call, is_inline), path) in found {
        let line = call.join(" ");
        faults.extend(refusal(rig, call, is_inline)?.map(|why| format!("{path}: {line}: {why}")));
    }
    ensure_none(&faults)
}

fn is_subcommand(word: &str, helps: &[Help]) -> bool {
    helps.iter().any(|help| help.command.get(1).is_some_and(|name| name == word))
}

/// The invocations of Lockstep's programs in a line of shell, including those nested in another
/// command.
fn calls(line: &str, helps: &[Help]) -> Vec<Vec<String>> {
    let words = shlex::split(line).unwrap_or_else(|| line.split(' ').map(String::from).collect());
    let substitutions = words.iter().filter_map(|it| it.strip_prefix("$(")?.strip_suffix(')'));
    let mut found: Vec<_> = substitutions.flat_map(|inner| calls(inner, helps)).collect();
    for command in words.split(|word| OPERATORS.contains(&word.as_str())) {
        let first = command.iter().position(|word| word != "sudo" && !word.contains('='));
        for (index, word) in command.iter().enumerate() {
            let next = command.get(index + 1).map_or("", String::as_str);
            let is_call = ["lockstep", "node-agent"].contains(&word.as_str())
                && (Some(index) == first || is_subcommand(next, helps));
            // `--write-manuals` is handled before the parser, and the test of the man pages covers
            // it.
            if is_call && next != "--write-manuals" {
                found.push(command[index..].to_vec());
            }
        }
    }
    found
}

/// The parser's error for an invocation, if any. An inline one may leave required arguments out.
fn refusal(rig: &Rig, mut call: Vec<String>, is_inline: bool) -> Result<Option<String>> {
    const INCOMPLETE: [&str; 3] = ["were not provided", "none was supplied", "Commands:"];
    let words = [&["--check-usage".to_owned()], &call[1..]].concat();
    let output = rig.run(&program(&call[0], &words)?)?;
    let is_incomplete = INCOMPLETE.iter().any(|text| output.stderr.contains(text));
    if output.code() == 0 || is_inline && is_incomplete {
        return Ok(None);
    }
    let error = output.stderr.lines().next().context("it failed without a word")?;
    let value = error.strip_prefix("error: invalid value '").and_then(|it| it.split_once('\''));
    let Some(index) = value.and_then(|(value, _)| placeholder(&call, value)) else {
        return Ok(Some(error.into()));
    };
    // Check the rest of the invocation, without the placeholder and its flag.
    let has_flag = call[index - 1].starts_with('-');
    call.drain(index - usize::from(has_flag)..=index);
    refusal(rig, call, true)
}

/// The index of `value` in `call`, if it is a placeholder for the reader or the shell, such as
/// `PID` or `$!`.
fn placeholder(call: &[String], value: &str) -> Option<usize> {
    let is_open = value.starts_with(|c: char| c.is_uppercase() || "$[.".contains(c));
    call.iter().position(|word| word == value).filter(|_| is_open)
}

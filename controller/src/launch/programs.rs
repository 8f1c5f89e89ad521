//! Splits a command of several programs, which has `:` between them as for `mpirun`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// One program's part of the command: its own options, and the program with its arguments.
#[derive(Default)]
pub struct ProgramWords<'a> {
    pub ranks: Option<u32>,
    pub host: Option<&'a str>,
    pub hostfile: Option<&'a Path>,
    /// The program and its arguments.
    pub command: &'a [OsString],
}

/// Returns at least one program. The first has only a command, since its options are the job's own.
pub fn split(words: &[OsString]) -> Result<Vec<ProgramWords<'_>>> {
    let mut parts = words.split(|word| word == ":");
    let first =
        ProgramWords { command: parts.next().unwrap_or_default(), ..ProgramWords::default() };
    let later = (2..).zip(parts).map(|(number, words): (usize, _)| {
        with_options(words).with_context(|| format!("program {number}"))
    });
    [Ok(first)].into_iter().chain(later).collect()
}

fn with_options(words: &[OsString]) -> Result<ProgramWords<'_>> {
    let mut segment = ProgramWords::default();
    let mut rest = words.iter();
    let next_flag = |rest: &[OsString]| rest.first()?.to_str().map(|word| word.starts_with('-'));
    while next_flag(rest.as_slice()) == Some(true) {
        let word = rest.next().and_then(|word| word.to_str()).unwrap_or_default();
        let (flag, attached) = word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
        let mut value = || {
            let value = attached.or_else(|| rest.next()?.to_str());
            value.with_context(|| format!("{flag} needs a value"))
        };
        match flag.trim_start_matches('-') {
            "n" | "np" | "c" => {
                segment.ranks = Some(value()?.parse().context("-n needs a number of ranks")?);
            }
            "H" | "host" | "hosts" => segment.host = Some(value()?),
            "f" | "hostfile" | "machinefile" => segment.hostfile = Some(Path::new(value()?)),
            _ => bail!("only -n, --host and --hostfile may follow ':'; put {flag} first"),
        }
    }
    Ok(ProgramWords { command: rest.as_slice(), ..segment })
}

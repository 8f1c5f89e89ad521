//! Several programs in one job, with `:` between them as for `mpirun`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// One program's words.
#[derive(Default)]
pub struct Segment<'a> {
    pub ranks: Option<u32>,
    pub host: Option<&'a str>,
    pub hostfile: Option<&'a Path>,
    /// The program and its arguments.
    pub command: &'a [OsString],
}

/// At least one segment. The first has only a command, since its options are the job's own.
pub fn split(words: &[OsString]) -> Result<Vec<Segment<'_>>> {
    let mut parts = words.split(|word| word == ":");
    let first = Segment { command: parts.next().unwrap_or_default(), ..Segment::default() };
    let later = (2..).zip(parts).map(|(number, words): (usize, _)| {
        with_options(words).with_context(|| format!("program {number}"))
    });
    [Ok(first)].into_iter().chain(later).collect()
}

fn with_options(words: &[OsString]) -> Result<Segment<'_>> {
    let mut segment = Segment::default();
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
    Ok(Segment { command: rest.as_slice(), ..segment })
}

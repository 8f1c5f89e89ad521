//! Tracks which program produced a directory's results, so that `v2/app` does not resume from the
//! results of `v1/app`.
//!
//! `programs.json` lists the programs that have run in the directory. A task's fingerprint includes
//! the program's name without directories, and a number that tells apart programs of that name. The
//! first program gets no number, so a directory without the file belongs to whichever program
//! resumes it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use lockstep_launcher::find_program;
use serde::{Deserialize, Serialize};

use super::directory::{Outdir, replace};
use crate::input::arguments;

const PROGRAMS: &str = "programs.json";

/// The `PROGRAM` argument, with the files that its words named when it ran.
#[derive(Debug, Serialize, Deserialize)]
struct ProgramCommand {
    /// The command with the directories of its words removed.
    name: String,
    words: Vec<CommandWord>,
    /// Where the output directory was. Paths are also compared relative to it, since it may be
    /// moved together with the program.
    outdir: PathBuf,
}

/// A file's path, and the same path with a final symbolic link resolved. Two Python environments
/// differ in the first, and two versions behind one link differ in the second.
type FileLocation = [PathBuf; 2];

#[derive(Debug, Serialize, Deserialize)]
struct CommandWord {
    text: String,
    /// The file that the word names when taken as a path.
    file: Option<FileLocation>,
    /// The file that the word names when looked up on the `PATH`. After `env`, `nice` and the like,
    /// any word can be a command.
    command: Option<FileLocation>,
}

impl CommandWord {
    fn new(text: &str) -> Self {
        let variable = |name: &str| env::var(name).ok();
        let expanded =
            shellexpand::full_with_context_no_errors(text, || variable("HOME"), variable);
        let path = Path::new(".").join(&*expanded);
        // Ignore a word that expands to a directory: `$TMPDIR` can differ in each batch job.
        let file = (expanded == text || path.is_file()).then(|| locate(&path)).flatten();
        let command = find_program((*expanded).as_ref(), ".".as_ref())
            .and_then(|it| locate(&Path::new(".").join(it)));
        Self { text: text.into(), file, command }
    }
}

fn locate(path: &Path) -> Option<FileLocation> {
    let own = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    let target = own.canonicalize().ok()?;
    // JSON cannot hold a path that is not UTF-8.
    Some([own, target].map(|path| path.to_string_lossy().into_owned().into()))
}

impl ProgramCommand {
    fn new(program: &str, outdir: &Outdir) -> Result<Self> {
        let name = |word| Path::new(word).file_name().and_then(|it| it.to_str()).unwrap_or(word);
        let words = match Path::new(program).is_file() {
            true => vec![program.into()],
            false => arguments::words(program),
        };
        Ok(Self {
            name: program.split_whitespace().map(name).collect::<Vec<_>>().join(" "),
            words: words.iter().map(|word| CommandWord::new(word)).collect(),
            outdir: outdir.join(".").canonicalize()?.to_string_lossy().into_owned().into(),
        })
    }

    fn is_same(&self, other: &Self) -> bool {
        let is_same_path = |(own, others): (&PathBuf, &PathBuf)| {
            let from_outdir = pathdiff::diff_paths(own, &self.outdir);
            own == others || from_outdir == pathdiff::diff_paths(others, &other.outdir)
        };
        let is_same_word = |(own, others): (&CommandWord, &CommandWord)| {
            let pairs = [(&own.file, &others.file), (&own.command, &others.command)];
            let mut named =
                pairs.into_iter().filter_map(|(a, b)| a.as_ref().zip(b.as_ref())).peekable();
            // Compare only files that existed both times, since a word can name a file that the
            // program has since created.
            match named.peek() {
                Some(_) => named.all(|(own, others)| own.iter().zip(others).all(is_same_path)),
                None => own.text == others.text,
            }
        };
        self.words.len() == other.words.len()
            && self.words.iter().zip(&other.words).all(is_same_word)
    }
}

/// An entry of `programs.json`. `place` numbers the programs that have the same name, from 0.
#[derive(Debug, Serialize, Deserialize)]
struct KnownProgram {
    place: usize,
    #[serde(flatten)]
    invocation: ProgramCommand,
}

/// Whether the directory has a `programs.json`.
pub fn is_known(outdir: &Outdir) -> bool {
    outdir.join(PROGRAMS).exists()
}

/// Records that `program` runs in the directory, and returns its part of each task's fingerprint.
/// With `is_same`, it is treated as the most recent program of its name, wherever that was.
pub fn register(outdir: &Outdir, program: &str, is_same: bool) -> Result<String> {
    let path = outdir.join(PROGRAMS);
    let read = || match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Vec::new()),
        bytes => Ok(serde_json::from_str(&lockstep_text::decode(&bytes?)?)?),
    };
    // The most recently used program is last.
    let mut entries: Vec<KnownProgram> =
        read().with_context(|| format!("cannot read {}", path.display()))?;
    let invocation = ProgramCommand::new(program, outdir)?;
    let is_namesake = |entry: &KnownProgram| entry.invocation.name == invocation.name;
    let known = (entries.iter()).rposition(|entry| {
        is_namesake(entry) && (is_same || entry.invocation.is_same(&invocation))
    });
    let place = match known {
        Some(index) => entries.remove(index).place,
        None => entries.iter().filter(|entry| is_namesake(entry)).count(),
    };
    let name = &invocation.name;
    let identity = if place == 0 { name.clone() } else { format!("{name}\0{place}") };
    entries.push(KnownProgram { place, invocation });
    replace(&path, |file| Ok(serde_json::to_writer_pretty(file, &entries)?))?;
    Ok(identity)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_program_is_known_by_its_file_however_that_is_spelled_or_moved() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().join(name);
        for version in ["old/v1", "old/v2"] {
            fs::create_dir_all(path(version)).unwrap();
            fs::write(path(version).join("app"), "").unwrap();
        }
        symlink("v1", path("old/current")).unwrap();
        let identity = |project: &str, program: &str, is_same| {
            let outdir = Outdir::create(&path(project).join("out")).unwrap();
            let program = format!("sh {} -v", path(project).join(program).display());
            register(&outdir, &program, is_same).unwrap()
        };
        assert_eq!(identity("old", "v1/app", false), "sh app -v");
        assert_eq!(identity("old", "v2/../current/app", false), "sh app -v");
        let second = identity("old", "v2/app", false);
        assert_ne!(second, "sh app -v");

        fs::rename(path("old"), path("new")).unwrap();
        assert_eq!(identity("new", "v2/app", false), second);
        assert_eq!(identity("new", "v1/app", false), "sh app -v");
        assert_eq!(identity("new", "v3/app", true), "sh app -v");
    }
}

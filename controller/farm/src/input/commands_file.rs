//! Reads the commands file, and follows it for lines that are appended while the farm runs.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use lockstep_text::figures::plural;
use lockstep_text::{self as text, InputError};

use super::arguments::ArgumentSyntax;
use super::commands::{MAX_FILE_BYTES, TaskList};
use crate::options::{FarmMode, Warn};

const MAX_PROBLEMS_SHOWN: usize = 20;

/// The commands file, and how much of it has been parsed.
pub struct CommandsFile {
    path: PathBuf,
    taken: usize,
    digest: u64,
    /// The file's size and modification time at the last read. `None` if the file is not followed:
    /// it is a pipe, or was edited.
    stamp: Option<(u64, SystemTime)>,
    has_unended_line: bool,
    /// How many lines were bad.
    pub refused: usize,
}

impl CommandsFile {
    /// Reads the whole file. Fails if any line is bad.
    pub fn open(path: &Path, mode: FarmMode, warn: Warn) -> Result<(Self, TaskList)> {
        let (path, stamp) = (path.to_owned(), stamp(path));
        let mut source =
            Self { path, taken: 0, digest: 0, stamp, has_unended_line: false, refused: 0 };
        let mut commands = TaskList::new(ArgumentSyntax::of(mode));
        source.take(&text::read_bytes(&source.path, MAX_FILE_BYTES)?, &mut commands, warn);
        source.ensure_no_bad_lines()?;
        if commands.len() == 0 {
            warn(&format!("{} lists no tasks", source.path.display()));
        }
        Ok((source, commands))
    }

    pub fn ensure_no_bad_lines(&self) -> Result<()> {
        let (path, lines) = (self.path.display(), plural(self.refused, "bad line"));
        ensure!(self.refused == 0, "{path} has {lines}, so nothing was run");
        Ok(())
    }

    pub fn refuse(&mut self, problem: InputError, warn: Warn) {
        self.refused += 1;
        if self.refused <= MAX_PROBLEMS_SHOWN {
            warn(&self.locate(problem));
        }
    }

    /// Adds the tasks of appended lines. A last line without a newline may be half written, so it
    /// is taken only if `is_final`, when the farm would otherwise end.
    pub fn follow(&mut self, commands: &mut TaskList, is_final: bool, warn: Warn) {
        let Some(now) = self.stamp.and_then(|_| stamp(&self.path)) else { return };
        if self.stamp.replace(now) == Some(now) && !(is_final && self.has_unended_line) {
            return;
        }
        let Ok(text) = text::read_bytes(&self.path, MAX_FILE_BYTES) else { return };
        let was_appended = text.split_at_checked(self.taken).is_some_and(|(old, new)| {
            let is_between_lines =
                old.is_empty() || new.is_empty() || old.ends_with(b"\n") || new.starts_with(b"\n");
            is_between_lines && digest(old) == self.digest
        });
        if !was_appended {
            self.stamp = None;
            let path = self.path.display();
            return warn(&format!("{path} was edited; the next run will see the changes"));
        }
        let ended = text.rfind_byte(b'\n').map_or(0, |at| at + 1);
        let end = if is_final { text.len() } else { ended.max(self.taken) };
        self.has_unended_line = end < text.len();
        self.take(&text[..end], commands, warn);
    }

    pub fn locate(&self, problem: InputError) -> String {
        problem.in_file(&self.path).to_string()
    }

    fn take(&mut self, text: &[u8], commands: &mut TaskList, warn: Warn) {
        commands.extend(&text[self.taken..], |problem| self.refuse(problem, warn));
        (self.taken, self.digest) = (text.len(), digest(text));
    }
}

fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((file.len(), file.modified().ok()?))
}

fn digest(text: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(text);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn appended_lines_arrive_whole_and_edits_do_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let said = RefCell::new(Vec::new());
        let warn = |text: &str| said.borrow_mut().push(text.to_owned());
        fs::write(&file, "a 1 1\n").unwrap();
        let (mut source, mut commands) =
            CommandsFile::open(file.path(), FarmMode::Fork, &warn).unwrap();
        let mut tasks_after = |text: &str, is_final| {
            fs::write(&file, text).unwrap();
            source.follow(&mut commands, is_final, &warn);
            commands.len()
        };
        assert_eq!(tasks_after("a 1 1\nb 1 1\nbad\nc 1 1 half", false), 2);
        assert_eq!(tasks_after("a 1 1\nb 1 1\nbad\nc 1 1 half", true), 3);
        assert_eq!(tasks_after("a 2 1\nb 1 1\nbad\nc 1 1 half\nd 1 1\n", true), 3);
        let said = said.into_inner();
        assert!(said[0].contains(":3: ") && said[1].contains("edited"), "{said:?}");
    }
}

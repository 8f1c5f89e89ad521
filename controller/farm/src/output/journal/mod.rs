//! Records finished tasks, so that a farm can be killed at any moment and resumed.
//!
//! `checkpoint_commands.txt` lists the tasks that are done, as in MPIScheduler. `journal.jsonl` has
//! a record of every attempt that ended, with a fingerprint of the command. The record is written
//! first, so a task that is in the checkpoint and has no record was finished by MPIScheduler.

use std::borrow::Cow;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use lockstep_model::Efficiency;
use lockstep_sched::farm::TaskId;
use lockstep_text::figures::plural;
use serde::{Deserialize, Serialize};

use crate::input::arguments::ArgumentSyntax;
use crate::input::commands::{TaskLine, TaskList};
use crate::output::directory::{Outdir, cannot_write, replace};

const SCHEMA: u32 = 1;
const JOURNAL: &str = "journal.jsonl";
const CHECKPOINT: &str = "checkpoint_commands.txt";
const FAILED: &str = "failed_commands.txt";

#[derive(Serialize, Deserialize)]
struct JournalHeader {
    schema: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskStatus {
    Done,
    Failed,
    Timeout,
    #[default]
    Unfinished,
}

/// One attempt at a task: a line of the journal. `summary.json` lists tasks in the same form.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AttemptRecord<'a> {
    #[serde(borrow)]
    pub id: Cow<'a, str>,
    pub status: TaskStatus,
    #[serde(borrow)]
    pub fingerprint: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<&'a str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_unix_s: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wall_s: Option<f64>,
    #[serde(default)]
    pub efficiency: Option<Efficiency>,
}

/// What the journal knows about one task.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskState {
    /// The status of the latest attempt with the task's current command.
    pub latest: TaskStatus,
    /// Whether the task still has to run.
    pub is_due: bool,
    pub core_seconds: Option<f32>,
    /// Whether the task last ran with a different program or arguments.
    is_changed: bool,
    /// The offset and length of the task's latest record in the journal.
    record: Option<(u64, u32)>,
}

impl TaskState {
    pub fn has_failed(&self) -> bool {
        matches!(self.latest, TaskStatus::Failed | TaskStatus::Timeout)
    }
}

/// A file that grows by whole lines.
struct AppendFile {
    file: File,
    path: PathBuf,
}

impl AppendFile {
    fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&path);
        Ok(Self { file: file.with_context(|| cannot_write(&path))?, path })
    }

    fn append(&self, lines: &[u8]) -> Result<()> {
        (&self.file).write_all(lines).with_context(|| cannot_write(&self.path))
    }
}

pub struct Journal {
    outdir: Outdir,
    /// The program's identity, from [`provenance`](crate::output::provenance).
    program: String,
    syntax: ArgumentSyntax,
    records: AppendFile,
    length: u64,
    checkpoint: AppendFile,
    entries: Vec<TaskState>,
    /// How many lines of the journal could not be parsed.
    damaged: usize,
    /// Whether a task runs again because its line in the checkpoint has no newline, and so may be
    /// the start of a longer id.
    has_unended_line: bool,
}

impl Journal {
    /// Opens the journal and the checkpoint, repairs torn writes, and works out which tasks are
    /// due.
    pub fn open(outdir: &Outdir, program: &str, commands: &TaskList) -> Result<Self> {
        let mut journal = Self {
            outdir: outdir.clone(),
            program: program.into(),
            syntax: commands.syntax(),
            records: AppendFile::open(outdir.join(JOURNAL))?,
            length: 0,
            checkpoint: AppendFile::open(outdir.join(CHECKPOINT))?,
            entries: vec![TaskState { is_due: true, ..TaskState::default() }; commands.len()],
            damaged: 0,
            has_unended_line: false,
        };
        let path = outdir.join(JOURNAL);
        journal.read_records(commands).with_context(|| format!("cannot use {}", path.display()))?;
        journal.read_checkpoint(commands)?;
        Ok(journal)
    }

    fn read_records(&mut self, commands: &TaskList) -> Result<()> {
        let (mut reader, mut line) = (BufReader::new(self.records.file.try_clone()?), Vec::new());
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            if self.length == 0 {
                check_header(&line)?;
            } else if let Ok(record) = serde_json::from_slice::<AttemptRecord>(&line) {
                if let Some(task) = commands.find(&record.id) {
                    if record.fingerprint == self.fingerprint(&commands.get(task)) {
                        self.note(task, &record, self.length, line.len());
                    } else {
                        self.entries[task.0 as usize] =
                            TaskState { is_due: true, is_changed: true, ..TaskState::default() };
                    }
                }
            } else {
                self.damaged += 1;
            }
            self.length += line.len() as u64;
            line.clear();
        }
        // A last line without a newline was being written when the farm was killed, so cut it off.
        let header = serde_json::to_string(&JournalHeader { schema: SCHEMA })? + "\n";
        line.retain(|&byte| byte != 0);
        if self.length == 0 && !header.as_bytes().starts_with(&line) {
            check_header(&line)?;
        }
        self.records.file.set_len(self.length)?;
        if self.length == 0 {
            self.append(header)?;
        }
        Ok(())
    }

    fn read_checkpoint(&mut self, commands: &TaskList) -> Result<()> {
        let listed = read_if_present(&self.checkpoint.path)?;
        let failed = read_if_present(&self.outdir.join(FAILED))?;
        let failed: std::collections::HashSet<&str> = failed.split_whitespace().collect();
        let (mut kept, mut adopted) = (String::new(), Vec::new());
        for line in listed.split_inclusive('\n') {
            let (id, is_whole) = (line.trim(), line.ends_with('\n'));
            let Some(task) = commands.find(id) else {
                if is_whole {
                    kept.push_str(line);
                }
                continue;
            };
            let entry = self.entries[task.0 as usize];
            // Adopt a task that MPIScheduler finished. Only a whole line counts, since the start of
            // one id can be another id.
            if is_whole && entry.record.is_none() && !entry.is_changed {
                let record = AttemptRecord {
                    status: if failed.contains(id) { TaskStatus::Failed } else { TaskStatus::Done },
                    ..self.blank(&commands.get(task))
                };
                let start = adopted.len();
                serde_json::to_writer(&mut adopted, &record)?;
                adopted.push(b'\n');
                self.note(task, &record, self.length + start as u64, adopted.len() - start);
            }
            let entry = &mut self.entries[task.0 as usize];
            if entry.latest == TaskStatus::Done && std::mem::take(&mut entry.is_due) {
                kept.extend([id, "\n"]);
            }
        }
        let unended = listed.rsplit('\n').next().and_then(|id| commands.find(id.trim()));
        self.has_unended_line = unended.is_some_and(|task| self.entries[task.0 as usize].is_due);
        self.append(adopted)?;
        if kept != listed {
            replace(&self.checkpoint.path, |file| file.write_all(kept.as_bytes()))?;
            self.checkpoint = AppendFile::open(self.outdir.join(CHECKPOINT))?;
        }
        Ok(())
    }

    fn append(&mut self, lines: impl AsRef<[u8]>) -> Result<()> {
        self.length += lines.as_ref().len() as u64;
        self.records.append(lines.as_ref())
    }

    fn note(&mut self, task: TaskId, record: &AttemptRecord, at: u64, length: usize) {
        let core_seconds = record.wall_s.zip(record.cores).map(|(s, n)| s as f32 * n as f32);
        let (latest, record) = (record.status, Some((at, length as u32)));
        self.entries[task.0 as usize] =
            TaskState { latest, is_due: true, core_seconds, is_changed: false, record };
    }

    /// A hash of the program and the task's arguments. Ranks and cost are left out: they say how to
    /// run a task, not what it computes.
    fn fingerprint(&self, task: &TaskLine) -> String {
        let mut hasher = fnv::FnvHasher::default();
        for part in [&self.program, "\n", task.args] {
            hasher.write(part.as_bytes());
        }
        // Split mode once passed quotes on as plain characters. A task that ran that way got other
        // arguments from the same text, so it must not match.
        if self.syntax == ArgumentSyntax::Words && task.args.contains(['"', '\'', '\\']) {
            hasher.write(b"\nunquoted");
        }
        format!("{:016x}", hasher.finish())
    }

    /// A record with only the task's id and fingerprint.
    pub fn blank<'a>(&self, task: &TaskLine<'a>) -> AttemptRecord<'a> {
        AttemptRecord {
            id: task.id.into(),
            fingerprint: self.fingerprint(task).into(),
            ..AttemptRecord::default()
        }
    }

    /// Warnings about tasks that will run again, and about damage to the files.
    pub fn notes(&self) -> Vec<String> {
        let count = |is: fn(&TaskState) -> bool| self.entries.iter().filter(|it| is(it)).count();
        let notes = [
            (
                count(|it| it.is_changed),
                "task",
                "will run again: the program or the arguments have changed",
            ),
            (count(|it| it.is_due && it.has_failed()), "task", "failed before, and will run again"),
            (self.damaged, "line", "of the journal could not be read"),
            (
                self.has_unended_line.into(),
                "task",
                "will run again: its checkpoint line has no end",
            ),
        ];
        let notes = notes.into_iter().filter(|(count, ..)| *count > 0);
        notes.map(|(count, noun, rest)| format!("{} {rest}", plural(count, noun))).collect()
    }

    pub fn entries(&self) -> &[TaskState] {
        &self.entries
    }

    /// Makes room for tasks that have been added.
    pub fn grow(&mut self, tasks: usize) {
        self.entries.resize(tasks, TaskState { is_due: true, ..TaskState::default() });
    }

    pub fn skip_failed(&mut self) {
        for entry in &mut self.entries {
            entry.is_due &= !entry.has_failed();
        }
    }

    /// Stores the end of an attempt. Once this returns, killing the farm does not undo it.
    pub fn record(&mut self, task: TaskId, record: &AttemptRecord, will_retry: bool) -> Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.note(task, record, self.length, line.len());
        self.entries[task.0 as usize].is_due = will_retry;
        self.append(line)?;
        let id = format!("{}\n", record.id);
        match record.status {
            TaskStatus::Done => self.checkpoint.append(id.as_bytes()),
            _ if will_retry => Ok(()),
            _ => AppendFile::open(self.outdir.join(FAILED))?.append(id.as_bytes()),
        }
    }

    /// Rewrites `failed_commands.txt`, or removes it if it would be empty. Failed tasks that are
    /// due to run again are listed only with `due_too`.
    pub fn list_failed(&self, commands: &TaskList, due_too: bool) -> Result<()> {
        let path = self.outdir.join(FAILED);
        let is_listed = |entry: &TaskState| entry.has_failed() && (due_too || !entry.is_due);
        if !self.entries.iter().any(is_listed) {
            return match fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => result.with_context(|| cannot_write(&path)),
            };
        }
        let mut failed = commands.since(0).zip(&self.entries).filter(|(_, it)| is_listed(it));
        replace(&path, |file| failed.try_for_each(|((_, task), _)| writeln!(file, "{}", task.id)))
    }

    /// Writes a task's entry of `summary.json`: its latest record, or a blank one if it is still
    /// due.
    pub fn write_task(&self, id: TaskId, task: &TaskLine, out: &mut dyn Write) -> io::Result<()> {
        match self.entries[id.0 as usize] {
            TaskState { is_due: false, record: Some((at, length)), .. } => {
                let mut line = vec![0; length as usize];
                self.records.file.read_exact_at(&mut line, at)?;
                out.write_all(line.trim_ascii_end())
            }
            _ => out.write_all(&serde_json::to_vec(&self.blank(task))?),
        }
    }
}

fn check_header(line: &[u8]) -> Result<()> {
    match serde_json::from_str(&lockstep_text::decode_any(line)) {
        Ok(JournalHeader { schema: SCHEMA }) if !line.contains(&0) => Ok(()),
        Ok(JournalHeader { schema }) if schema != SCHEMA => {
            bail!("it has schema {schema}, and this Lockstep reads only {SCHEMA}")
        }
        _ => {
            bail!("line 1 is not the header of a farm's journal (UTF-8, one record per line)")
        }
    }
}

fn read_if_present(path: &Path) -> Result<String> {
    match fs::read(path) {
        Ok(bytes) => Ok(lockstep_text::decode_any(&bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests;

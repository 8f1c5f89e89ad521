//! Fuzz entry points for the farm's parsers, called by `tests/fuzz`. Each panics if a result breaks
//! an invariant.

use std::fs;

use crate::input::commands::TaskList;
use crate::input::nodefile;
use crate::input::nodefile::MAX_SLOTS;
use crate::output::directory::Outdir;
use crate::output::journal::Journal;

/// Parses a commands file, and checks that each task is found by its id and that the id is safe as
/// a file name.
pub fn commands(text: &[u8]) {
    let mut commands = TaskList::default();
    commands.extend(text, drop);
    for (index, task) in commands.since(0) {
        assert_eq!(commands.find(task.id), Some(index));
        assert!(!task.id.is_empty() && !task.id.contains('/') && task.id != "..");
        assert!(!task.id.starts_with('#'));
    }
}

/// Parses a node file, and checks that ssh could not take a node's name for an option.
pub fn node_file(text: &str) {
    for node in nodefile::parse(text).unwrap_or_default() {
        assert!(!node.name.is_empty() && !node.name.starts_with('-'));
        assert!(node.slots.is_none_or(|slots| (1..=MAX_SLOTS).contains(&slots)));
    }
}

/// Opens a journal and a checkpoint twice, and checks that the same tasks are due both times.
pub fn journal(journal: &[u8], checkpoint: &[u8]) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let outdir = Outdir::create(directory.path())?;
    fs::write(outdir.join("journal.jsonl"), journal)?;
    fs::write(outdir.join("checkpoint_commands.txt"), checkpoint)?;
    let mut commands = TaskList::default();
    commands.extend(b"a 1 1 x.fa\na1 1 1 y.fa\nb 2 5 z.fa", drop);
    let due = || {
        let journal = Journal::open(&outdir, "align", &commands).ok()?;
        Some(Vec::from_iter(journal.entries().iter().map(|entry| entry.is_due)))
    };
    assert_eq!(due(), due());
    Ok(())
}

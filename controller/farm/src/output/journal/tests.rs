use tempfile::TempDir;

use super::*;
use crate::output::provenance;

/// A journal of schema 1, for the program `align` and the tasks of [`TASKS`].
const SAMPLE: &str = include_str!("sample.jsonl");
const TASKS: &str = "a 1 1 x.fa\na1 1 1 y.fa\nb 2 5 z.fa\n";

fn directory(files: &[(&str, &str)]) -> (TempDir, Outdir) {
    let directory = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    let outdir = Outdir::create(directory.path()).unwrap();
    (directory, outdir)
}

/// The ids of the tasks that a run would start.
fn due(outdir: &Outdir, program: &str, tasks: &str) -> Result<String> {
    let mut commands = TaskList::default();
    commands.extend(tasks.as_bytes(), |problem| panic!("{problem:?}"));
    let journal = Journal::open(outdir, &provenance::register(outdir, program, false)?, &commands)?;
    let due = commands.since(0).zip(journal.entries()).filter(|(_, entry)| entry.is_due);
    Ok(due.map(|((_, task), _)| task.id).collect::<Vec<_>>().join(" "))
}

#[test]
fn the_stored_sample_resumes_and_changes_are_noticed() {
    let cases = [
        ("align", TASKS, "b"),
        ("/opt/bin/align", "a 8 99 x.fa\na1 1 1   y.fa # again\n", ""),
        ("align", "a 1 1 other.fa\na1 1 1 y.fa\nc 1 1\n", "a c"),
        ("fold", TASKS, "a a1 b"),
    ];
    for (program, tasks, expected) in cases {
        let (_keep, outdir) = directory(&[(JOURNAL, SAMPLE), (CHECKPOINT, "a\na1\n")]);
        assert_eq!(due(&outdir, program, tasks).unwrap(), expected);
        assert_eq!(due(&outdir, program, tasks).unwrap(), expected, "on the next run");
    }
}

#[test]
fn a_split_task_that_got_its_quotes_as_text_runs_again() {
    let (_keep, outdir) = directory(&[(CHECKPOINT, "plain\nquoted\n")]);
    let due = |syntax| {
        let mut commands = TaskList::new(syntax);
        commands.extend(b"plain 1 1 a b\nquoted 1 1 'a b'\n", |problem| panic!("{problem:?}"));
        let journal = Journal::open(&outdir, "task.so", &commands).unwrap();
        Vec::from_iter(journal.entries().iter().map(|entry| entry.is_due))
    };
    // The first open adopts both tasks with fingerprints of the plain text, as an old split run
    // did.
    assert_eq!(due(ArgumentSyntax::Shell), [false, false]);
    assert_eq!(due(ArgumentSyntax::Words), [false, true]);
}

#[test]
fn a_write_torn_at_any_byte_never_marks_a_task_that_did_not_end() {
    let lines: Vec<&str> = SAMPLE.split_inclusive('\n').collect();
    let writes = [(0, lines[0]), (0, lines[1]), (1, "a1\n"), (0, lines[2]), (1, "a\n")];
    let bytes: Vec<_> =
        writes.iter().flat_map(|(to, it)| it.chars().map(move |c| (*to, c))).collect();
    for cut in 0..=bytes.len() {
        let [journal, checkpoint]: [String; 2] = [0, 1]
            .map(|file| bytes[..cut].iter().filter(|it| it.0 == file).map(|it| it.1).collect());
        let (_keep, outdir) = directory(&[(JOURNAL, &journal), (CHECKPOINT, &checkpoint)]);
        let expected = match checkpoint.trim_end() {
            "" | "a" => "a a1 b",
            "a1" => "a b",
            _ => "b",
        };
        assert_eq!(due(&outdir, "align", TASKS).unwrap(), expected, "cut at {cut}");
        assert_eq!(due(&outdir, "align", TASKS).unwrap(), expected, "again, cut at {cut}");
    }
}

#[test]
fn a_directory_of_mpi_scheduler_resumes_without_its_failures() {
    let (_keep, outdir) = directory(&[(CHECKPOINT, "a\r\nother\nb\n"), (FAILED, "b")]);
    assert_eq!(due(&outdir, "align", TASKS).unwrap(), "a1 b");
    assert_eq!(fs::read_to_string(outdir.join(CHECKPOINT)).unwrap(), "a\nother\n");
    assert_eq!(due(&outdir, "align", "a 1 1 changed.fa").unwrap(), "a");
}

#[test]
fn files_that_an_editor_has_saved_still_resume() {
    let utf16 = "\u{feff}a\r\na1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for checkpoint in [utf16, b"a\ra1\r".to_vec(), b"a\na1\n\0\0".to_vec()] {
        let (_keep, outdir) = directory(&[(JOURNAL, &format!("\u{feff}{SAMPLE}"))]);
        fs::write(outdir.join(CHECKPOINT), checkpoint).unwrap();
        assert_eq!(due(&outdir, "align", TASKS).unwrap(), "b");
    }
}

#[test]
fn an_id_that_may_be_torn_is_not_passed_over_in_silence() {
    let (_keep, outdir) = directory(&[(CHECKPOINT, "b\na")]);
    let mut commands = TaskList::default();
    commands.extend(TASKS.as_bytes(), |problem| panic!("{problem:?}"));
    let notes = Journal::open(&outdir, "align", &commands).unwrap().notes();
    assert_eq!(notes, ["1 task will run again: its checkpoint line has no end"]);
}

#[test]
fn a_newer_or_foreign_journal_is_refused_and_kept() {
    let one_line = SAMPLE.replace('\n', "\r");
    for (text, cause) in [
        ("{\"schema\":2}\n", "schema 2"),
        ("notes\n", "line 1"),
        ("notes", "line 1"),
        (one_line.as_str(), "line 1"),
    ] {
        let (_keep, outdir) = directory(&[(JOURNAL, text)]);
        assert!(format!("{:#}", due(&outdir, "align", TASKS).unwrap_err()).contains(cause));
        assert_eq!(fs::read_to_string(outdir.join(JOURNAL)).unwrap(), text);
    }
}

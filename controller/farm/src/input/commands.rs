//! Parses the commands file, which has one task per line: `ID RANKS COST [ARG ...]`. Pure.

use std::hash::BuildHasher;
use std::num::IntErrorKind;

use bstr::ByteSlice;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};
use lockstep_sched::farm::TaskId;
use lockstep_text::{InputError, quote, strict};

use super::arguments::{self, ArgumentSyntax};

/// The size limit of a commands file. Offsets into it must fit in 32 bits.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
/// MPIScheduler's limit, which leaves room for a suffix in the name of a log file.
const MAX_ID_BYTES: usize = 199;
/// Linux passes a shell at most 128 KiB as one argument.
const MAX_LINE_BYTES: usize = 120_000;
const FORM: &str = "a line is ID RANKS COST [ARG ...]";

/// The `RANKS` field: `MAX`, or `MIN-MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankRange {
    pub min_cores: Option<u32>,
    pub max_cores: u32,
}

/// One task of the commands file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskLine<'a> {
    pub id: &'a str,
    pub ranks: RankRange,
    pub cost: i64,
    /// The arguments as written, with one space between words and no comment.
    pub args: &'a str,
    pub line: u32,
}

struct StoredTask {
    /// Offsets into the list's text: the start of the id, the start of the arguments, and their
    /// end.
    bounds: [u32; 3],
    ranks: RankRange,
    cost: i64,
    line: u32,
}

impl StoredTask {
    fn id<'a>(&self, text: &'a str) -> &'a str {
        &text[self.bounds[0] as usize..self.bounds[1] as usize]
    }
}

/// All tasks of a commands file. Their text is kept in one string, so that millions of tasks need
/// little memory.
#[derive(Default)]
pub struct TaskList {
    text: String,
    tasks: Vec<StoredTask>,
    by_id: HashTable<u32>,
    hasher: DefaultHashBuilder,
    lines: u32,
    syntax: ArgumentSyntax,
}

impl TaskList {
    pub fn new(syntax: ArgumentSyntax) -> Self {
        Self { syntax, ..Self::default() }
    }

    /// Parses further lines of the file and adds their tasks. A bad line is reported and left out.
    pub fn extend(&mut self, text: &[u8], mut report: impl FnMut(InputError)) {
        // Reserve once: each growth of the table would rehash every id, in a cache-hostile order.
        let max_tasks = text.lines().filter(|line| line.len() >= "a 1 1".len()).count();
        let rehash = |&index: &u32| self.hasher.hash_one(self.tasks[index as usize].id(&self.text));
        self.by_id.reserve(max_tasks, rehash);
        let mut args = String::new();
        for line in text.lines() {
            self.lines += 1;
            args.clear();
            if let Err(cause) = self.add(line, &mut args) {
                report(InputError::at(self.lines as usize, cause));
            }
        }
    }

    /// Parses one line. `args` is an empty scratch buffer.
    fn add(&mut self, line: &[u8], args: &mut String) -> Result<(), String> {
        // Invalid UTF-8 is allowed only in a comment, so parse the valid prefix and check below
        // that a comment starts in it.
        let mut rest = line.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let is_all_text = rest.len() == line.len();
        let [id, ranks, cost] = [(); 3].map(|()| next_field(&mut rest));
        let has_comment = arguments::normalise(rest, self.syntax, args);
        if !is_all_text && has_comment != Ok(true) {
            strict(line).map_err(|error| error.cause)?;
        }
        let Some(id) = id else { return Ok(()) };
        if args.len() > MAX_LINE_BYTES {
            return Err(format!("the line is longer than {MAX_LINE_BYTES} bytes"));
        }
        let ranks = ranks.ok_or_else(|| format!("RANKS and COST are missing: {FORM}"))?;
        check_id(id)?;
        let ranks = parse_ranks(ranks)?;
        let cost = parse_cost(cost.ok_or_else(|| format!("COST is missing: {FORM}"))?)?;
        has_comment?;

        let Self { text, tasks, by_id, hasher, .. } = self;
        let id_of = |&index: &u32| tasks[index as usize].id(text);
        let rehash = |index: &u32| hasher.hash_one(id_of(index));
        match by_id.entry(hasher.hash_one(id), |index| id_of(index) == id, rehash) {
            Entry::Occupied(other) => {
                let line = tasks[*other.get() as usize].line;
                return Err(format!("the id {} is already used on line {line}", quote(id)));
            }
            Entry::Vacant(place) => place.insert(tasks.len() as u32),
        };
        let start = text.len();
        text.extend([id, args]);
        let bounds = [start, start + id.len(), text.len()].map(|at| at as u32);
        tasks.push(StoredTask { bounds, ranks, cost, line: self.lines });
        Ok(())
    }

    pub fn syntax(&self) -> ArgumentSyntax {
        self.syntax
    }

    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn get(&self, task: TaskId) -> TaskLine<'_> {
        let stored = &self.tasks[task.0 as usize];
        let &StoredTask { bounds: [_, start, end], ranks, cost, line } = stored;
        let args = &self.text[start as usize..end as usize];
        TaskLine { id: stored.id(&self.text), ranks, cost, args, line }
    }

    pub fn find(&self, id: &str) -> Option<TaskId> {
        let is_it = |&index: &u32| self.tasks[index as usize].id(&self.text) == id;
        self.by_id.find(self.hasher.hash_one(id), is_it).map(|&index| TaskId(index))
    }

    /// The tasks from index `first` on.
    pub fn since(&self, first: usize) -> impl Iterator<Item = (TaskId, TaskLine<'_>)> {
        (first as u32..self.len() as u32).map(|index| (TaskId(index), self.get(TaskId(index))))
    }
}

/// Takes a word off the front of a line, unless it starts a comment.
fn next_field<'a>(line: &mut &'a str) -> Option<&'a str> {
    let text = Some(line.trim_start()).filter(|it| !it.is_empty() && !it.starts_with('#'))?;
    let field;
    (field, *line) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    Some(field)
}

fn check_id(id: &str) -> Result<(), String> {
    let is_unseen = |c: char| {
        c.is_control()
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}'..='\u{ffff}')
    };
    let fault = match id {
        "." | ".." => "is a directory's name".into(),
        _ if id.contains('/') => "has a '/'".into(),
        _ if id.contains(is_unseen) => "has a control character".into(),
        _ if id.len() > MAX_ID_BYTES => format!("is longer than {MAX_ID_BYTES} bytes"),
        _ => return Ok(()),
    };
    Err(format!("the id {} {fault}, and ids name the log files", quote(id)))
}

fn parse_ranks(word: &str) -> Result<RankRange, String> {
    let ranks = match word.split_once('-') {
        None => word.parse().ok().map(|max_cores| RankRange { min_cores: None, max_cores }),
        Some((min_cores, max_cores)) => (min_cores.parse().ok().zip(max_cores.parse().ok()))
            .filter(|&(min_cores, max_cores)| (1..=max_cores).contains(&min_cores))
            .map(|(min_cores, max_cores)| RankRange { min_cores: Some(min_cores), max_cores }),
    };
    ranks.ok_or_else(|| {
        format!("RANKS is {}, not a number of cores such as 4 or a range such as 2-8", quote(word))
    })
}

fn parse_cost(word: &str) -> Result<i64, String> {
    word.parse().map_err(|error: std::num::ParseIntError| {
        let advice = match error.kind() {
            IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => "too large: use a larger unit",
            _ if word.contains('#') => "not a number: put a space before a comment",
            _ if word.parse().is_ok_and(f64::is_finite) => "not a whole number: use a smaller unit",
            _ => "not a number: write 1 if the cost is unknown",
        };
        format!("COST is {}, which is {advice}", quote(word))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8]) -> (TaskList, Vec<InputError>) {
        let (mut commands, mut problems) = (TaskList::default(), Vec::new());
        commands.extend(&lockstep_text::transcode(text).unwrap(), |problem| problems.push(problem));
        (commands, problems)
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "# genes\n\nalign7 4 1200 --in  é.fa # largest\nb 2-8 -1\n";
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variants: [Vec<u8>; 6] = [
            clean.into(),
            format!("\u{feff}{}", clean.replace('\n', " \r\n")).into(),
            clean.replace('\n', "\r").into(),
            clean.replace(' ', "\t").trim_end().into(),
            [b"# caf\xe9", clean.as_bytes()].concat(),
            utf16,
        ];
        let (four, range) = (
            RankRange { min_cores: None, max_cores: 4 },
            RankRange { min_cores: Some(2), max_cores: 8 },
        );
        let expected = [
            TaskLine { id: "align7", ranks: four, cost: 1200, args: "--in é.fa", line: 3 },
            TaskLine { id: "b", ranks: range, cost: -1, args: "", line: 4 },
        ];
        for variant in variants {
            let (commands, problems) = read(&variant);
            assert_eq!(problems, []);
            assert_eq!(commands.since(0).map(|(_, task)| task).collect::<Vec<_>>(), expected);
            assert_eq!((commands.find("b"), commands.find("c")), (Some(TaskId(1)), None));
        }
    }

    #[test]
    fn only_a_stray_byte_is_refused_and_not_the_character_that_stands_for_one() {
        let (commands, problems) = read(&["a#1 1 1 \u{fffd} #".as_bytes(), b" caf\xe9"].concat());
        assert_eq!(problems, []);
        let task = commands.get(TaskId(0));
        assert_eq!((task.id, task.args), ("a#1", "\u{fffd}"));
    }

    #[test]
    fn each_bad_line_is_named_with_its_cause() {
        let (long_id, long_line) = (format!("{} 1 1", "x".repeat(200)), "y 1 1 ".repeat(30_000));
        let cases: [(&[u8], &str); 20] = [
            (b"a 1 1", "already used on line 1"),
            (b"b four 1", "RANKS is \"four\""),
            (b"b -1 1", "RANKS"),
            (b"b 8-2 1", "RANKS"),
            (b"b 0-2 1", "RANKS"),
            (b"b 1 many", "not a number"),
            (b"b 1 1.5", "not a whole number"),
            (b"b 1 99999999999999999999", "too large"),
            (b"b 1", "COST is missing"),
            (b"b", "RANKS and COST are missing"),
            (b"../b 1 1", "'/'"),
            (b".. 1 1", "directory"),
            (b"b\x1b[2J 1 1", "control character"),
            (b"b 1 1 caf\xe9", "UTF-8"),
            (b"b 1 1 '# caf\xe9'", "UTF-8"),
            (b"\xe9 1 1", "UTF-8"),
            (b"b 1 1# fast", "a space before a comment"),
            (b"b 1 1 --seed 7 &", "background"),
            (long_id.as_bytes(), "longer than 199"),
            (long_line.as_bytes(), "line is longer"),
        ];
        for (line, cause) in cases {
            let (commands, problems) = read(&[b"a 1 1\n", line, b"\nz 1 1\n"].concat());
            assert!(
                matches!(&problems[..], [it] if it.line == Some(2) && it.cause.contains(cause))
            );
            assert_eq!(commands.len(), 2, "{cause}");
        }
    }
}

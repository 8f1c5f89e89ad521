//! The output of `sacct --parsable2`, also as a spreadsheet saves it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use csv::{ReaderBuilder, StringRecord};
use lockstep_text::units::slurm_seconds;
use lockstep_text::{self as text, InputError, quote};
use time::PrimitiveDateTime;
use time::format_description::well_known::Iso8601;

use super::{MAX_NUMBER, WorkloadRecord, number};
use crate::hostlist;

pub(super) const EXAMPLE: &str = "sacct -aXP -o JobID,Submit,Start,Elapsed,NNodes,NodeList";
const JOB_ID: &[&str] = &["JobID", "JobIDRaw"];
/// The columns whose text can hold the delimiter, which `sacct` does not quote.
const FREE_TEXT: &[&str] = &[
    "JobName",
    "Comment",
    "AdminComment",
    "SystemComment",
    "Constraints",
    "Extra",
    "SubmitLine",
    "WorkDir",
];
/// How many lines may stand above the header, besides comments.
const TITLE_LINES: usize = 5;
/// What `sacct` prints for a time or for nodes that a job does not have.
const ABSENT: &[&str] = &["", "Unknown", "None", "None assigned", "INVALID"];

fn is_among(names: &[&str], word: &str) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(word))
}

/// Where the header of a log from `sacct` is, and how its fields are written.
pub(super) struct Layout {
    line: usize,
    delimiter: u8,
    /// A spreadsheet quotes fields. In what `sacct` prints, a quote is part of a job's name.
    has_quotes: bool,
}

impl Layout {
    /// `None` if the log is not from `sacct`. A title, the command or Excel's `sep=` may come first.
    pub fn of(log: &str) -> Option<Self> {
        let is_known = |name: &str| {
            let name = name.trim().trim_matches('"');
            is_among(JOB_ID, name) || is_among(&["NNodes", "AllocNodes", "NodeList"], name)
        };
        let is_remark = |line: &str| line.starts_with(['#', ';']) || line.contains("sacct -");
        b"|,;\t".iter().find_map(|&delimiter| {
            let between = char::from(delimiter);
            let is_row = |line: &str| line.split(between).filter(|it| !it.is_empty()).count() > 1;
            let lines = text::lines(log).filter(|it| !is_remark(it.1));
            let (line, header) = lines.take(TITLE_LINES + 1).find(|it| is_row(it.1))?;
            let has_quotes = delimiter != b'|' || header.starts_with('"');
            header.split(between).any(is_known).then_some(Self { line, delimiter, has_quotes })
        })
    }
}

/// Whether a log's first line is from `sacct` with `--noheader`, or without `--parsable2`.
pub(super) fn is_mangled(line: &str) -> bool {
    line.matches('|').count() > 1 || line.split_whitespace().any(|word| is_among(JOB_ID, word))
}

/// The jobs in the order of their submission.
pub(super) fn parse(log: &str, layout: &Layout) -> Result<Vec<WorkloadRecord>, InputError> {
    let above = layout.line - 1;
    let log = log.splitn(layout.line, '\n').last().unwrap_or_default();
    let mut reader = ReaderBuilder::new();
    reader.quoting(layout.has_quotes).delimiter(layout.delimiter);
    reader.has_headers(false).flexible(true).trim(csv::Trim::All);
    let (mut header, mut rows) = (None::<Header>, Vec::new());
    for fields in reader.from_reader(log.as_bytes()).into_records() {
        let fields = fields.map_err(InputError::new)?;
        let at = |cause: String| {
            // The reader's position is before the blank lines that it has skipped.
            let (line, byte) = fields.position().map_or((1, 0), |it| (it.line(), it.byte()));
            let blank = log.bytes().skip(byte as usize).take_while(|&it| it == b'\n').count();
            InputError::at(above + line as usize + blank, cause)
        };
        let is_comment = fields.len() == 1 && fields[0].starts_with('#');
        if is_comment || fields.iter().all(str::is_empty) {
            continue;
        }
        // Exports that were joined have a header each.
        let is_header = |known: &Header| fields.iter().filter(|it| known.has(it)).count() > 2;
        match header.as_ref().filter(|known| !is_header(known)) {
            Some(header) => rows.extend(SacctRow { header, fields: &fields }.job().map_err(at)?),
            None => header = Some(Header::new(&fields).map_err(at)?),
        }
    }
    if rows.is_empty() {
        return Err(InputError::new("the log has no jobs, or only steps, whose JobID has a point"));
    }
    Ok(in_order(rows))
}

/// Ends the running jobs at the log's last time, and keeps the later row of a job that two exports list.
fn in_order(rows: Vec<(WorkloadRecord, Option<f64>)>) -> Vec<WorkloadRecord> {
    let latest = |(job, start): &(WorkloadRecord, Option<f64>)| {
        start.map_or(job.submit, |start| start + job.run_time.max(0.0))
    };
    let last = rows.iter().map(latest).fold(0.0, f64::max);
    let (mut jobs, mut places) = (Vec::<WorkloadRecord>::new(), HashMap::<_, (usize, bool)>::new());
    for (mut job, start) in rows {
        let has_ended = !job.run_time.is_nan();
        if !has_ended {
            job.run_time = start.map_or(0.0, |start| last - start);
        }
        match places.entry((job.name.clone(), job.submit.to_bits())) {
            Entry::Occupied(mut place) => {
                let (index, had_ended) = *place.get();
                if (has_ended, job.run_time) > (had_ended, jobs[index].run_time) {
                    jobs[index] = job;
                    place.insert((index, has_ended));
                }
            }
            Entry::Vacant(place) => {
                place.insert((jobs.len(), has_ended));
                jobs.push(job);
            }
        }
    }
    jobs.sort_by(|a, b| {
        a.submit.total_cmp(&b.submit).then_with(|| hostlist::natural_order(&a.name, &b.name))
    });
    jobs
}

struct Header {
    names: Vec<String>,
    /// The first and the last column of free text.
    free_text: Option<(usize, usize)>,
}

impl Header {
    fn new(fields: &StringRecord) -> Result<Self, String> {
        let names = Vec::from_iter(fields.iter().map(String::from));
        let is_free = |name: &String| is_among(FREE_TEXT, name);
        let free_text = names.iter().position(is_free).zip(names.iter().rposition(is_free));
        let header = Self { names, free_text };
        let has_any = |names: &[&str]| names.iter().any(|name| header.has(name));
        let has_span = header.has("Start") && header.has("End");
        let needs = [
            (has_any(JOB_ID), "JobID"),
            (has_any(&["Submit", "Start"]), "Submit or Start"),
            (has_span || has_any(&["Elapsed", "ElapsedRaw"]), "Elapsed, or Start and End"),
            (has_any(&["NNodes", "AllocNodes", "NodeList"]), "NNodes or NodeList"),
        ];
        match needs.into_iter().find(|need| !need.0) {
            Some((_, name)) => Err(format!("the header lacks {name}; export with `{EXAMPLE}`")),
            None => Ok(header),
        }
    }

    fn has(&self, name: &str) -> bool {
        !name.is_empty() && self.names.iter().any(|it| it.eq_ignore_ascii_case(name))
    }
}

struct SacctRow<'a> {
    header: &'a Header,
    fields: &'a StringRecord,
}

impl SacctRow<'_> {
    /// The job, and when it started. Its run time is NaN if it has not ended. `None` for a step.
    fn job(&self) -> Result<Option<(WorkloadRecord, Option<f64>)>, String> {
        let name = self.get(JOB_ID)?.ok_or("the job has no JobID")?;
        if !name.starts_with(|it: char| it.is_ascii_digit()) {
            return Err(format!("JobID is {}, not a job's number", quote(name)));
        } else if name.contains('.') {
            return Ok(None);
        }
        let start = self.time("Start")?;
        // A running job has an Elapsed. Without that, its run time is not known.
        let has_elapsed = self.header.has("Elapsed") || self.header.has("ElapsedRaw");
        let unended = if has_elapsed { 0.0 } else { f64::NAN };
        let run_time = match (self.get(&["ElapsedRaw"])?, self.get(&["Elapsed"])?) {
            (Some(raw), _) => number(raw, "ElapsedRaw")?,
            (_, Some(clock)) => {
                slurm_seconds(clock).filter(|&it| it <= MAX_NUMBER).ok_or_else(|| {
                    format!("Elapsed is {}, not a time such as 1-02:03:04", quote(clock))
                })?
            }
            _ => self.time("End")?.zip(start).map_or(unended, |(end, start)| end - start),
        };
        let nodes = self.get(&["NodeList"])?;
        // NNodes is rounded from 1,024 on, so the list comes first.
        let size = match (nodes, self.get(&["NNodes", "AllocNodes"])?) {
            (Some(list), _) => {
                hostlist::expand(list).map_err(|it| format!("NodeList: {it}"))?.len() as u64
            }
            (_, Some(count)) => node_count(count)?,
            _ => 0,
        };
        let job = WorkloadRecord {
            name: name.into(),
            submit: self.time("Submit")?.or(start).unwrap_or(0.0),
            run_time,
            size,
            communication: None,
            placed: start.zip(nodes.map(String::from)),
        };
        Ok(Some((job, start)))
    }

    /// The value in the first of these columns that the log has. Delimiters in free text shift the
    /// columns after it, so those are counted from the end.
    fn get(&self, names: &[&str]) -> Result<Option<&str>, String> {
        let Header { names: all, free_text } = self.header;
        let find = |name: &&str| all.iter().position(|it| it.eq_ignore_ascii_case(name));
        let Some(column) = names.iter().find_map(find) else { return Ok(None) };
        let (found, expected) = (self.fields.len(), all.len());
        let column = match (found.checked_sub(expected), *free_text) {
            (Some(0), _) => column,
            (Some(_), Some((first, _))) if column < first => column,
            (Some(extra), Some((_, last))) if column > last => column + extra,
            _ => return Err(format!("the line has {found} fields, and the header {expected}")),
        };
        Ok(Some(&self.fields[column]).filter(|it| !is_among(ABSENT, it)))
    }

    /// Seconds from 1970. Only differences matter, so the time zone is taken to be UTC.
    fn time(&self, column: &str) -> Result<Option<f64>, String> {
        let Some(field) = self.get(&[column])? else { return Ok(None) };
        let iso = field.replacen(' ', "T", 1).replace('/', "-");
        let date = PrimitiveDateTime::parse(&iso, &Iso8601::DEFAULT);
        let seconds = date.map(|it| it.assume_utc().unix_timestamp() as f64);
        // A smaller number is a spreadsheet's count of days.
        let unix = || number(field, column).ok().filter(|&it| it >= 1e8);
        seconds.ok().or_else(unix).map(Some).ok_or_else(|| {
            format!("{column} is {}, not a time such as 2026-01-31T14:05:00", quote(field))
        })
    }
}

/// Reads `12`, or `1.50K`, where K is 1,024.
fn node_count(field: &str) -> Result<u64, String> {
    let (digits, unit) = field.strip_suffix(['K', 'k']).map_or((field, 1.0), |it| (it, 1024.0));
    let count = number(digits, "NNodes").ok().filter(|&it| it >= 0.0);
    count
        .map(|it| (it * unit).round() as u64)
        .ok_or_else(|| format!("NNodes is {}, not a count such as 12 or 1.5K", quote(field)))
}

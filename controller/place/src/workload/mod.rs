//! Job logs: `sacct`'s, the Standard Workload Format, and the six columns of Mishra, Agrawal and
//! Malakar.

mod sacct;

use std::path::Path;

use lockstep_text::{self as text, InputError, quote};

use crate::profile::CommClass;

/// The size limit of a log file. The largest log of the Parallel Workloads Archive is well under
/// it.
pub const SIZE_LIMIT: u64 = 1 << 30;
/// The largest magnitude of a number, so that sums of times stay exact.
const MAX_NUMBER: f64 = 1e12;

const SWF_FIELDS: usize = 18;
const PAPER_COLUMNS: [&str; 6] = ["Job_name", "Submit", "Runtime", "Nodes", "Comment", "Perc"];

/// One line of a log. Times are in seconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkloadRecord {
    /// The job's number or name.
    pub name: String,
    /// When the job was submitted.
    pub submit: f64,
    /// How long the job ran; not positive if unknown.
    pub run_time: f64,
    /// The job's processors or nodes; 0 if unknown.
    pub size: u64,
    /// The job's class and the share of its time spent communicating, if the log gives them.
    pub communication: Option<(CommClass, f64)>,
    /// When the job started and its host list, if the log gives both.
    pub placed: Option<(f64, String)>,
}

impl WorkloadRecord {
    /// Whether the job can be replayed.
    pub fn is_usable(&self) -> bool {
        self.size > 0 && self.run_time > 0.0
    }
}

/// Reads a log file.
pub fn load(path: &Path) -> Result<Vec<WorkloadRecord>, InputError> {
    parse(&text::read(path, SIZE_LIMIT)?).map_err(|error| error.in_file(path))
}

/// Reads a log in any of the formats. The first line that is not a comment decides which.
pub fn parse(log: &str) -> Result<Vec<WorkloadRecord>, InputError> {
    let records =
        sacct::Layout::of(log).map_or_else(|| by_blanks(log), |it| sacct::parse(log, &it))?;
    if records.is_empty() {
        return Err(InputError::new("the log has no jobs"));
    }
    Ok(records)
}

fn by_blanks(log: &str) -> Result<Vec<WorkloadRecord>, InputError> {
    let mut records = Vec::new();
    let mut width = None;
    for (number, line) in text::lines(log) {
        let content = line.split([';', '#']).next().unwrap_or_default();
        let fields: Vec<&str> = content.split_whitespace().take(2 * SWF_FIELDS).collect();
        if fields.is_empty() {
            continue;
        }
        let record = match (fields.len(), *width.get_or_insert(fields.len())) {
            _ if records.is_empty() && sacct::is_mangled(line) => Err(format!(
                "this looks like the output of sacct; export it with --parsable2 and its header, \
                 as in `{}`",
                sacct::EXAMPLE
            )),
            (SWF_FIELDS, SWF_FIELDS) => swf(&fields),
            (6, 6) if is_header(&fields) => continue,
            (6, 6) => paper(&fields),
            (found, expected @ (6 | SWF_FIELDS)) => {
                Err(format!("expected {expected} fields like the lines before, but found {found}"))
            }
            _ => Err(format!(
                "expected the {SWF_FIELDS} numbers of SWF, the columns \"{}\" separated by blanks, \
                 or the header of `sacct --parsable2`, but found {}",
                PAPER_COLUMNS.join(" "),
                quote(line)
            )),
        };
        records.push(record.map_err(|cause| InputError::at(number, cause))?);
    }
    Ok(records)
}

fn is_header(fields: &[&str]) -> bool {
    fields.iter().zip(PAPER_COLUMNS).all(|(field, column)| field.eq_ignore_ascii_case(column))
}

fn swf(fields: &[&str]) -> Result<WorkloadRecord, String> {
    let allocated = number(fields[4], "the processors allocated")?;
    let size =
        if allocated > 0.0 { allocated } else { number(fields[7], "the processors requested")? };
    Ok(WorkloadRecord {
        name: fields[0].to_owned(),
        submit: number(fields[1], "the submit time")?,
        run_time: number(fields[3], "the run time")?,
        size: size.ceil() as u64,
        ..WorkloadRecord::default()
    })
}

fn paper(fields: &[&str]) -> Result<WorkloadRecord, String> {
    let submit = number(fields[1], "Submit")
        .map_err(|cause| format!("{cause}; a header must be \"{}\"", PAPER_COLUMNS.join(" ")))?;
    let class = match number(fields[4], "Comment")? {
        0.0 => CommClass::Compute,
        1.0 => CommClass::Comm,
        _ => return Err(format!("Comment is {}, not 0 or 1", quote(fields[4]))),
    };
    let percent = number(fields[5].trim_end_matches('%'), "Perc")?;
    if !(0.0..=100.0).contains(&percent) {
        return Err(format!("Perc is {percent}, not a percentage from 0 to 100"));
    }
    Ok(WorkloadRecord {
        name: fields[0].to_owned(),
        submit,
        run_time: number(fields[2], "Runtime")?,
        size: number(fields[3], "Nodes")?.ceil() as u64,
        communication: Some((class, percent / 100.0)),
        placed: None,
    })
}

fn number(field: &str, meaning: &str) -> Result<f64, String> {
    let parsed = field.parse().ok().filter(|number: &f64| number.abs() <= MAX_NUMBER);
    parsed
        .ok_or_else(|| format!("{meaning} is {}, not a number up to {MAX_NUMBER:e}", quote(field)))
}

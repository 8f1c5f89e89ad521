//! Reads text files as people save them, with errors that give the file and line.
//!
//! Every file that a user writes is [read](read) here.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bstr::{ByteSlice, ByteVec};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// A size limit that no hand-written or generated configuration file comes near.
pub const CONFIGURATION_LIMIT: u64 = 64 << 20;
/// This many bytes of a stream are checked for binary data before the rest is read.
const HEAD: u64 = 8192;

/// What is wrong with an input, and where. It prints as `FILE:LINE: cause`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct InputError {
    /// The file, if the text came from one.
    pub file: Option<PathBuf>,
    /// The line, from 1, if the error is on one.
    pub line: Option<usize>,
    /// The cause, as a sentence for people.
    pub cause: String,
}

impl InputError {
    /// An error in the input as a whole.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self { file: None, line: None, cause: cause.to_string() }
    }

    /// An error on one line.
    pub fn at(line: usize, cause: impl fmt::Display) -> Self {
        Self { line: Some(line), ..Self::new(cause) }
    }

    /// Names the file, unless one is named already.
    pub fn in_file(mut self, file: &Path) -> Self {
        self.file.get_or_insert_with(|| file.to_owned());
        self
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.cause)
    }
}

/// Reads a file of at most `limit` bytes, and [decodes](decode) it. `-` is standard input.
pub fn read(path: &Path, limit: u64) -> Result<String, InputError> {
    read_bytes(path, limit).map(ByteVec::into_string_lossy)
}

/// As [`read`], but keeps bytes that are not UTF-8, for a format that must refuse them.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, InputError> {
    let read = || {
        if path == Path::new("-") {
            return read_from(io::stdin().lock(), limit);
        }
        let file = File::open(path).map_err(InputError::new)?;
        check_size(file.metadata().map_or(0, |metadata| metadata.len()), limit)?;
        read_from(file, limit)
    };
    read().map_err(|error| error.in_file(path))
}

/// As [`read_bytes`], for a stream, which may have no end.
pub fn read_from(stream: impl Read, limit: u64) -> Result<Vec<u8>, InputError> {
    let (mut stream, mut bytes) = (stream.take(limit.saturating_add(1)), Vec::new());
    let head = stream.by_ref().take(HEAD).read_to_end(&mut bytes).map_err(InputError::new)?;
    if head as u64 == HEAD {
        transcode(&bytes)?;
        stream.read_to_end(&mut bytes).map_err(InputError::new)?;
    }
    check_size(bytes.len() as u64, limit)?;
    transcode(&bytes)
}

fn check_size(size: u64, limit: u64) -> Result<(), InputError> {
    let (shift, unit) = match limit.trailing_zeros() {
        _ if size <= limit => return Ok(()),
        30.. => (30, "GiB"),
        20.. => (20, "MiB"),
        10.. => (10, "KiB"),
        _ => (0, "bytes"),
    };
    Err(InputError::new(format!("larger than the limit of {} {unit}", limit >> shift)))
}

/// Turns UTF-8, or UTF-16 with a byte order mark, into UTF-8 whose lines end in `\n`.
///
/// A byte that is not UTF-8 is kept, so that Latin-1 in a comment does no harm. See [`strict`].
pub fn transcode(bytes: &[u8]) -> Result<Vec<u8>, InputError> {
    let text = transcode_any(bytes);
    if text.contains(&0) {
        return Err(InputError::new("not a text file: unpack it, or save it as UTF-8"));
    }
    Ok(text)
}

fn transcode_any(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(bytes.len());
    let mut decoder =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    decoder.read_to_end(&mut text).expect("reading from memory does not fail");
    // Files that were joined with `cat` have a byte order mark in the middle.
    for line_end in ["\r\n", "\r", "\n\u{feff}"] {
        if text.contains_str(line_end) {
            text = text.replace(line_end, "\n");
        }
    }
    text
}

/// Requires [transcoded](transcode) bytes to be UTF-8. Remove the comments first.
pub fn strict(bytes: &[u8]) -> Result<&str, InputError> {
    str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split_str("\n").count();
        InputError::at(line, "the line is not UTF-8 text; save the file as UTF-8")
    })
}

/// As [`transcode`], with U+FFFD for each byte that is not UTF-8.
pub fn decode(bytes: &[u8]) -> Result<String, InputError> {
    transcode(bytes).map(ByteVec::into_string_lossy)
}

/// As [`decode`], for a file in which a crash may have left zeros.
pub fn decode_any(bytes: &[u8]) -> String {
    transcode_any(bytes).into_string_lossy()
}

/// The lines that are not blank, trimmed, each with its number from 1.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// A piece of the input for a message: shortened, escaped and in quotes.
pub fn quote(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let shown: String = text.chars().take(MAX_CHARS).collect();
    let rest = if shown.len() < text.len() { "..." } else { "" };
    format!("{shown:?}{rest}")
}

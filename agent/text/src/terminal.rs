//! Output for people and for `--json`: messages on standard error, results on standard output.
//!
//! Either stream may be closed, and both are shared with the job.

use std::fmt::Display;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The style of ordinary text.
pub const PLAIN: Style = Style::new();
/// The style of titles and headline figures.
pub const BOLD: Style = Style::new().bold();
/// The style of labels and table headings.
pub const DIM: Style = Style::new().dimmed();
/// The style of failures.
pub const ALERT: Style = AnsiColor::Red.on_default().bold();

/// Prints `lockstep: MESSAGE` on standard error. The message may quote a user's text.
pub fn say(message: impl Display) {
    show(&format!("lockstep: {}\n", printable(&message.to_string())));
}

/// Prints text on standard error in one write, so that a job's output cannot split it.
/// Colours are removed unless the stream is a terminal that wants them.
pub fn show(text: &str) {
    let mut stderr = io::stderr();
    // A failure to write to standard error cannot be reported anywhere.
    let _ = match anstream::AutoStream::choice(&stderr) {
        anstream::ColorChoice::Never => {
            stderr.write_all(anstream::adapter::strip_str(text).to_string().as_bytes())
        }
        _ => stderr.write_all(text.as_bytes()),
    };
}

/// Prints a command's result on standard output, with colours as in [`show`].
/// A closed pipe, as after `| head`, is not an error.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// [Prints](print) a result as one line of JSON.
pub fn print_json(document: &impl Serialize) -> io::Result<()> {
    print(&(serde_json::to_string(document)? + "\n"))
}

/// [Prints](print) a result as indented JSON.
pub fn print_json_indented(document: &impl Serialize) -> io::Result<()> {
    print(&(serde_json::to_string_pretty(document)? + "\n"))
}

/// Replaces control characters and bidirectional overrides, which a terminal would act on.
pub fn printable(text: &str) -> String {
    let replace = |c: char| match c {
        '\n' | '\t' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '?',
        c if c.is_control() => '?',
        c => c,
    };
    text.chars().map(replace).collect()
}

/// A user's text, made [`printable`] and cut with `…` to at most `width` terminal columns.
pub fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    // A zero-width character counts as one column, so that the result's length is bounded too.
    let columns = |c: char| c.width().unwrap_or(1).max(1);
    if text.chars().map(columns).sum::<usize>() <= width {
        return text;
    }
    let mut used = 0;
    let has_room = |&c: &char| {
        used += columns(c);
        used < width
    };
    text.chars().take_while(has_room).chain(['…']).collect()
}

/// Joins words into lines of at most `width` terminal columns. A longer word gets its own line.
pub fn wrap(words: impl IntoIterator<Item = impl AsRef<str>>, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        let word = word.as_ref();
        match lines.last_mut() {
            Some(line) if line.width() + word.width() < width => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        assert_eq!(fit("a\x1b[2J\nbcdefgh", 9), "a?[2J bc…");
    }

    #[test]
    fn wide_characters_take_two_columns() {
        assert_eq!([6, 5, 4].map(|width| fit("模拟器", width)), ["模拟器", "模拟…", "模…"]);
        assert_eq!(wrap(["模拟", "a", "b"], 6), ["模拟 a", "b"]);
    }
}

//! Scans a task's arguments for quotes and comments, and refuses what a shell would misread. Pure.

use lockstep_text::quote;

use crate::options::FarmMode;

/// Which syntax a task's arguments have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ArgumentSyntax {
    /// The arguments are passed to `/bin/sh`.
    #[default]
    Shell,
    /// In split mode, [`words`] splits the arguments. Quotes and backslashes work as in a shell,
    /// and nothing is expanded.
    Words,
}

impl ArgumentSyntax {
    pub const fn of(mode: FarmMode) -> Self {
        match mode {
            FarmMode::Split => Self::Words,
            _ => Self::Shell,
        }
    }
}

/// Appends the arguments in `text` to `out`, with one space between words and no comment. Returns
/// whether `text` had a comment.
pub fn normalise(text: &str, syntax: ArgumentSyntax, out: &mut String) -> Result<bool, String> {
    let is_shell = syntax == ArgumentSyntax::Shell;
    // The closing character of each open quote and substitution, the innermost last.
    let mut open: Vec<char> = Vec::new();
    let mut chars = text.trim_start().chars().peekable();
    // The previous character, or `None` if it was escaped.
    let mut previous = Some(' ');
    let mut owes_space = false;
    while let Some(c) = chars.next() {
        let inner = open.last().copied();
        let is_operator = |c: char| is_shell && ";&|(".contains(c);
        if inner.is_none() && c.is_whitespace() {
            (previous, owes_space) = (Some(' '), true);
            continue;
        } else if inner.is_none()
            && c == '#'
            && previous.is_some_and(|p| p == ' ' || is_operator(p))
        {
            return Ok(true);
        }
        if std::mem::take(&mut owes_space) {
            out.push(' ');
        }
        out.push(c);
        let before = previous.replace(c);
        match (inner, c) {
            (Some(closer), _) if c == closer => {
                open.pop();
            }
            (Some('\''), _) => {}
            (_, '\\') => {
                out.push(chars.next().ok_or("the line ends in a backslash; a task is one line")?);
                previous = None;
            }
            (_, '`') if is_shell => open.push('`'),
            (_, '(') if is_shell && (before == Some('$') || inner == Some(')')) => open.push(')'),
            (_, '{') if is_shell && before == Some('$') => open.push('}'),
            (_, '"') => open.push('"'),
            // A single quote is an ordinary character inside double quotes, even in
            // `"${name:-it's}"`.
            (_, '\'') if open.iter().rfind(|&&it| it != '}') != Some(&'"') => open.push('\''),
            (None, '&') if is_shell && !matches!(before, Some('<' | '>')) => {
                out.push(
                    chars
                        .next_if_eq(&'&')
                        .ok_or_else(|| background(text, chars.clone().collect()))?,
                );
            }
            // In `x=1;y=2` the shell would run `y=2` as the last command, and the task would
            // succeed whatever the program did.
            (None, ';' | '|')
                if is_shell && before != Some(' ') && is_assignment(chars.clone()) =>
            {
                let word = word_before(text, &chars.collect::<String>());
                let quoted = lockstep_text::shell::quote(&word);
                return Err(format!(
                    "the {c} in {} would end the command: quote it, as in {quoted}",
                    quote(&word)
                ));
            }
            _ => {}
        }
    }
    match open.first() {
        Some(closer) => {
            Err(format!("a closing {closer} is missing; put \\ before a quote that is plain text"))
        }
        None => Ok(false),
    }
}

fn is_assignment(text: impl Iterator<Item = char>) -> bool {
    let end = text.enumerate().find(|&(_, c)| !c.is_ascii_alphanumeric() && c != '_');
    matches!(end, Some((1.., '=')))
}

/// The word of `text` that contains the character just before its suffix `rest`.
fn word_before(text: &str, rest: &str) -> String {
    let before = &text[..text.len() - rest.len()];
    let start = before.rsplit(char::is_whitespace).next().unwrap_or_default();
    start.to_owned() + rest.split(char::is_whitespace).next().unwrap_or_default()
}

/// The error message for the `&` in `text` that is followed by `rest`.
fn background(text: &str, rest: String) -> String {
    let word = word_before(text, &rest);
    let advice = match &*word {
        "&" => {
            "remove it, since the farm runs tasks side by side, or write '&' to pass it on".into()
        }
        _ if word.starts_with("&>") => "write >FILE 2>&1 to redirect both outputs".into(),
        _ => format!("quote it, as in {}", lockstep_text::shell::quote(&word)),
    };
    format!("the & in {} would leave the program in the background: {advice}", quote(&word))
}

/// The argument vector for [normalised](normalise) arguments.
pub fn words(arguments: &str) -> Vec<String> {
    shlex::Shlex::new(arguments).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, syntax: ArgumentSyntax) -> Result<String, String> {
        let mut out = String::new();
        normalise(text, syntax, &mut out).map(|_| out)
    }

    #[test]
    fn a_comment_starts_only_at_the_start_of_a_word() {
        for (text, expected) in [
            ("--out run#1.dat  --seed 7", "--out run#1.dat --seed 7"),
            ("x.h5#group2   # only this & that's a comment", "x.h5#group2"),
            (r##"'#a' "#b" \#c ''#d \ #e"##, r##"'#a' "#b" \#c ''#d \ #e"##),
            ("$# ${#x} ${x#y} $(a)#b;#c", "$# ${#x} ${x#y} $(a)#b;"),
            ("# nothing", ""),
        ] {
            assert_eq!(read(text, ArgumentSyntax::Shell).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn quoted_text_stays_as_it_is() {
        for text in [
            r#""My  Data/run 1.dat" 'a	b # c' d\ \ e"#,
            r#""it's  $(echo "a  #b")" `echo  "c"` "${x:-it's  d}""#,
            r#"'a\' "b\"  c" $((1  & (2)  ))"#,
            r#"'x=1&y=2' a\&b 2>&1 <&- && "&"; A=1 b|c"#,
        ] {
            assert_eq!(read(text, ArgumentSyntax::Shell).as_deref(), Ok(text));
        }
    }

    #[test]
    fn what_would_not_run_as_written_is_refused_with_the_cure() {
        for (text, cause) in [
            ("file:///q?x=1&y=2 z", "quote it, as in 'file:///q?x=1&y=2'"),
            ("q?x=1;y=2", "quote it, as in 'q?x=1;y=2'"),
            ("--where x=1|y=2", "quote it, as in 'x=1|y=2'"),
            ("--seed 7 &", "remove it"),
            ("(a &) ; b", "background"),
            ("a &&& b", "background"),
            (r"a \>& b", "background"),
            ("a &>log", ">FILE 2>&1"),
            ("it's", "closing '"),
            ("$(a", "closing )"),
            ("a \\", "backslash"),
        ] {
            let error = read(text, ArgumentSyntax::Shell).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn split_mode_has_quotes_and_no_operators() {
        let text =
            read(r#"q?x=1&y=2  "My  Data" $(a;#b '#c' '' # d"#, ArgumentSyntax::Words).unwrap();
        assert_eq!(words(&text), ["q?x=1&y=2", "My  Data", "$(a;#b", "#c", ""]);
    }
}

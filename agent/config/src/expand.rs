//! `$NAME`, `${NAME}` and a leading `~` in paths.

/// A part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathPiece<'a> {
    /// Literal text.
    Text(&'a str),
    /// The value of this environment variable.
    Variable(&'a str),
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub(crate) fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_in_name)
}

/// Splits a path into text and variables, so that a script can expand it on another machine.
pub fn pieces(path: &str) -> Result<Vec<PathPiece<'_>>, String> {
    let (mut pieces, mut rest) = (Vec::new(), path);
    if path == "~" || path.starts_with("~/") {
        pieces.push(PathPiece::Variable("HOME"));
        rest = &path[1..];
    }
    while let Some((text, after)) = rest.split_once('$') {
        let (piece, after) = match after.strip_prefix('$') {
            Some(after) => (PathPiece::Text("$"), after),
            None => {
                let name_and_rest = match after.strip_prefix('{') {
                    Some(braced) => braced.split_once('}'),
                    None => after
                        .split_at_checked(after.find(|c| !is_in_name(c)).unwrap_or(after.len())),
                };
                let (name, after) = (name_and_rest.filter(|(name, _)| is_variable(name)))
                    .ok_or("expected $NAME, ${NAME}, or $$ for a dollar sign")?;
                (PathPiece::Variable(name), after)
            }
        };
        pieces.extend([PathPiece::Text(text), piece]);
        rest = after;
    }
    pieces.push(PathPiece::Text(rest));
    pieces.retain(|&piece| piece != PathPiece::Text(""));
    Ok(pieces)
}

/// Expands a path on this machine. An empty variable is an error: `$WORK/x` must not become `/x`.
pub fn expand(path: &str) -> Result<String, String> {
    let value = |piece| match piece {
        PathPiece::Text(text) => Ok(text.to_owned()),
        PathPiece::Variable(name) => (std::env::var(name).ok().filter(|value| !value.is_empty()))
            .ok_or_else(|| format!("{path:?} needs ${name}, which is not set")),
    };
    pieces(path)?.into_iter().map(value).collect()
}

#[cfg(test)]
mod tests {
    use super::PathPiece::{Text, Variable};
    use super::*;

    #[test]
    fn variables_are_told_from_text() {
        let expected =
            [Variable("HOME"), Text("/"), Variable("A_1"), Variable("B"), Text("c~"), Text("$")];
        assert_eq!(pieces("~/$A_1${B}c~$$").unwrap(), expected);
        for bad in ["$", "a$/b", "${A", "${}", "$(id)", "${A:-b}", "$1"] {
            assert!(pieces(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_unset_variable_is_named() {
        assert!(expand("$LOCKSTEP_NEVER_SET/x").unwrap_err().contains("$LOCKSTEP_NEVER_SET,"));
    }
}

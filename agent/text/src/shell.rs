//! Words as a POSIX shell reads them.

/// Whether a shell would take this word as it stands.
pub fn is_plain(word: &str) -> bool {
    word.bytes().all(|byte| {
        byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"%+,-./:=@_".contains(&byte)
    })
}

/// Quotes `word` so that a shell takes it as one word and expands nothing in it.
pub fn quote(word: &str) -> String {
    match word {
        _ if is_plain(word) && !word.is_empty() => word.into(),
        _ => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

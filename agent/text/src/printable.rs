//! Users' text, made safe to show on a terminal.

/// Replaces what a terminal would obey, and not show.
pub fn printable(text: &str) -> String {
    let replace = |c: char| match c {
        '\n' | '\t' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '?',
        c if c.is_control() => '?',
        c => c,
    };
    text.chars().map(replace).collect()
}

//! Numbers and names, made short enough to take in at a glance.

use lockstep_text::printable;

/// How far a figure can be trusted. A sum is as weak as its weakest part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    #[default]
    Exact,
    Estimate,
    LowerBound,
}

impl Trust {
    pub fn exact_if(exact: bool) -> Self {
        if exact { Self::Exact } else { Self::Estimate }
    }

    pub fn sign(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::Estimate => "~",
            Self::LowerBound => "≥",
        }
    }

    /// Puts its sign before a figure.
    pub fn mark(self, figure: String) -> String {
        match self {
            Self::Exact => figure,
            _ => format!("{}{}", self.sign(), figure.replace("<0.1", "0")),
        }
    }
}

pub fn seconds(value: f64) -> String {
    let whole = value.round() as u64;
    match whole {
        _ if value <= 0.0 => "0 s".into(),
        0..600 => scaled(value * 1e9, &[" ns", " µs", " ms", " s"]),
        600..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        _ => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

pub fn bytes(value: u64) -> String {
    scaled(value as f64, &[" B", " kB", " MB", " GB", " TB", " PB", " EB"])
}

/// Every digit of an exact count, while they fit; three of any other.
pub fn count(value: u64, trust: Trust) -> String {
    if trust != Trust::Exact || value >= 1_000_000_000_000 {
        return scaled(value as f64, &["", "k", "M", "G", "T", "P", "E"]);
    }
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000, trust), value % 1000),
    }
}

pub fn percent(fraction: f64) -> String {
    match fraction * 100.0 {
        value if value <= 0.0 => "0%".into(),
        value if value < 0.05 => "<0.1%".into(),
        value if value < 9.95 || (99.5..99.95).contains(&value) => format!("{value:.1}%"),
        value => format!("{value:.0}%"),
    }
}

pub fn plural(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Such as `Rank 3`, or `Ranks 0, 1, 2, 3, 4 and 59 more`.
pub fn list(noun: &str, names: &[String]) -> String {
    match names {
        [name] => format!("{noun} {name}"),
        _ if names.len() <= 6 => format!("{noun}s {}", names.join(", ")),
        _ => format!("{noun}s {} and {} more", names[..5].join(", "), names.len() - 5),
    }
}

/// Such as `0–3, 8`, from rising numbers.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, _, .., last] => format!("{first}–{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
    });
    runs.collect::<Vec<_>>().join(", ")
}

/// A user's text, made harmless and at most `width` characters long.
pub fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.chars().count() <= width {
        return text;
    }
    text.chars().take(width.saturating_sub(1)).chain(['…']).collect()
}

/// Three digits and a unit, where each unit is 1,000 of the one before, and the first is whole.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals =
        if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let shown = [0.0, 4.2e-7, 0.012_34, 0.999_9, 9.999, 599.0, 754.0, 90_000.0].map(seconds);
        assert_eq!(
            shown,
            ["0 s", "420 ns", "12.3 ms", "1.00 s", "10.0 s", "599 s", "12m 34s", "25h 00m"]
        );
        assert_eq!([999, 999_999, u64::MAX].map(bytes), ["999 B", "1.00 MB", "18.4 EB"]);
    }

    #[test]
    fn only_exact_counts_show_every_digit() {
        let shown = [Trust::Exact, Trust::Estimate, Trust::LowerBound].map(|t| count(1_204_050, t));
        assert_eq!(shown, ["1,204,050", "1.20M", "1.20M"]);
    }

    #[test]
    fn a_little_is_not_shown_as_nothing() {
        assert_eq!(
            [0.0, 1e-5, 0.004, 0.997, 1.0].map(percent),
            ["0%", "<0.1%", "0.4%", "99.7%", "100%"]
        );
    }

    #[test]
    fn three_numbers_in_a_row_make_a_range() {
        assert_eq!(ranges([0, 1, 2, 4, 5, 9, u32::MAX]), "0–2, 4, 5, 9, 4294967295");
    }

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        assert_eq!(fit("a\x1b[2J\nbcdefgh", 9), "a?[2J bc…");
    }
}

//! Times, sizes, counts and lists, short enough to take in at a glance.

/// A measured time, to three digits: `12.3 ms`, `599 s`, `12m 34s`, `25h 00m`.
pub fn seconds(value: f64) -> String {
    let whole = value.round() as u64;
    match whole {
        _ if value <= 0.0 => "0 s".into(),
        0..600 => scaled(value * 1e9, &[" ns", " µs", " ms", " s"]),
        600..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        _ => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// A time that a person has waited or will wait: `306 ms`, `4.2 s`, `2 min 5 s`, `1 h 30 min`.
pub fn elapsed(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if seconds < 0.9995 => format!("{:.0} ms", seconds * 1e3),
        0..60 => format!("{seconds:.1} s"),
        60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        _ => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}

/// As [`seconds`], but never finer than a second, so that a live display does not flicker.
pub fn whole_seconds(value: f64) -> String {
    if value < 600.0 { format!("{} s", value as u64) } else { seconds(value) }
}

/// As `squeue` shows a time: M:SS, H:MM:SS or D-HH:MM:SS.
pub fn clock(seconds: u64) -> String {
    match (seconds / 86400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, m, s) => format!("{m}:{s:02}"),
        (0, h, m, s) => format!("{h}:{m:02}:{s:02}"),
        (d, h, m, s) => format!("{d}-{h:02}:{m:02}:{s:02}"),
    }
}

/// A size in powers of 1,000, to three digits: `1.50 MB`.
pub fn bytes(value: u64) -> String {
    scaled(value as f64, &[" B", " kB", " MB", " GB", " TB", " PB", " EB"])
}

/// An exact count, with every digit if it is below 10^12: `1,204,050`.
pub fn count(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        1000..1_000_000_000_000 => format!("{},{:03}", count(value / 1000), value % 1000),
        _ => rough_count(value),
    }
}

/// An estimated count, to three digits: `1.20M`.
pub fn rough_count(value: u64) -> String {
    scaled(value as f64, &["", "k", "M", "G", "T", "P", "E"])
}

/// A fraction as a percentage. A decimal is added near 0 and 100, where rounding would mislead.
pub fn percent(fraction: f64) -> String {
    match fraction * 100.0 {
        value if value <= 0.0 => "0%".into(),
        value if value < 0.05 => "<0.1%".into(),
        value if value < 9.95 || (99.5..99.95).contains(&value) => format!("{value:.1}%"),
        value => format!("{value:.0}%"),
    }
}

/// Such as `1 rank` or `4 ranks`.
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

/// Three digits and a unit. Each unit is 1,000 of the one before, and the first has no decimals.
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
}

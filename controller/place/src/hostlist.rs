//! Slurm's host list expressions, such as `rack[1-2]n[01-16],login`.

use std::cmp::Ordering;
use std::fmt::Write;

use lockstep_text::quote;

/// The most numbers in one range, as in Slurm.
pub const MAX_RANGE: u64 = 65_536;
/// The most names in one expression.
pub const MAX_NAMES: usize = 1 << 20;
/// The most bytes in a name, as in the DNS.
pub const MAX_NAME_LENGTH: usize = 255;

/// Why an expression is not a host list. Each variant holds the offending text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    /// A bracket is unmatched, or inside another.
    #[error("the brackets in {} do not pair up", quote(.0))]
    Brackets(String),
    /// Something between brackets is not `N` or `N-M` with `N <= M`.
    #[error("{} is not a number or a rising range such as 01-16", quote(.0))]
    Range(String),
    /// A range is longer than [`MAX_RANGE`].
    #[error("the range {} has more than {MAX_RANGE} numbers", quote(.0))]
    LongRange(String),
    /// A name is longer than [`MAX_NAME_LENGTH`], or has a character that no name may have.
    #[error("{} is not a name: use up to {MAX_NAME_LENGTH} printable characters", quote(.0))]
    Name(String),
    /// The list is longer than [`MAX_NAMES`].
    #[error("the list has more than {MAX_NAMES} names")]
    TooMany,
}

/// Every name in an expression, in order and with its repeats. Commas and blanks separate.
///
/// ```
/// let names = lockstep_place::hostlist::expand("n[08-10],login").unwrap();
/// assert_eq!(names, ["n08", "n09", "n10", "login"]);
/// ```
pub fn expand(expression: &str) -> Result<Vec<String>, HostlistError> {
    let mut bracketed = false;
    let terms = expression.split(|c: char| {
        bracketed = c == '[' || (bracketed && c != ']');
        !bracketed && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for term in terms.filter(|term| !term.is_empty()) {
        names.extend(expand_term(term, MAX_NAMES - names.len())?);
    }
    Ok(names)
}

/// The shortest plain expression that [expands](expand) to these names in this order.
pub fn compress<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let names: Vec<S> = names.into_iter().collect();
    let parts: Vec<_> = names.iter().map(|name| Numbered::split(name.as_ref())).collect();
    let mut terms = Vec::new();
    for family in parts.chunk_by(Numbered::is_like) {
        let Numbered { prefix, digits, suffix } = family[0];
        terms.push(match family {
            [_] => format!("{prefix}{digits}{suffix}"),
            _ => format!("{prefix}[{}]{suffix}", ranges_of(family)),
        });
    }
    terms.join(",")
}

/// Orders names as people do: `n2` before `n10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    fn pieces(name: &str) -> impl Iterator<Item = (bool, usize, &[u8])> {
        name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|piece| {
            let zeros = piece.iter().take_while(|&&byte| byte == b'0').count();
            (!piece[0].is_ascii_digit(), piece.len() - zeros, &piece[zeros..])
        })
    }
    pieces(a).cmp(pieces(b)).then_with(|| a.cmp(b))
}

/// Checks that `name` can be part of a host list and is safe to print.
pub fn check_name(name: &str) -> Result<(), HostlistError> {
    let allowed = |c: char| c.is_alphanumeric() || (c.is_ascii_graphic() && !",[]".contains(c));
    if name.is_empty() || name.len() > MAX_NAME_LENGTH || !name.chars().all(allowed) {
        return Err(HostlistError::Name(name.to_owned()));
    }
    Ok(())
}

fn expand_term(term: &str, room: usize) -> Result<Vec<String>, HostlistError> {
    let unpaired = || HostlistError::Brackets(term.to_owned());
    let check_size = |count: u64, length: usize| match (count > room as u64, length) {
        (true, _) => Err(HostlistError::TooMany),
        (false, ..=MAX_NAME_LENGTH) => Ok(()),
        (false, _) => Err(HostlistError::Name(term.to_owned())),
    };
    let (mut brackets, mut tail) = (Vec::new(), term);
    let (mut count, mut longest) = (1_u64, 0);
    while let Some((before, rest)) = tail.split_once('[') {
        let (inside, after) = rest.split_once(']').ok_or_else(unpaired)?;
        if before.contains(']') || inside.contains('[') {
            return Err(unpaired());
        }
        let ranges = inside.split(',').take(room + 1).map(Range::parse);
        let ranges = ranges.collect::<Result<Vec<_>, _>>()?;
        count = count.saturating_mul(ranges.iter().map(Range::len).sum());
        longest += before.len() + ranges.iter().map(|range| range.width).max().unwrap_or(0);
        check_size(count, longest)?;
        brackets.push((before, ranges));
        tail = after;
    }
    if tail.contains(']') {
        return Err(unpaired());
    }
    check_size(count, longest + tail.len())?;

    // Each pass at least doubles the number of names, so all passes together cost at most twice as
    // much as the last.
    let (mut names, mut fixed) = (vec![String::new()], String::new());
    for (before, ranges) in &brackets {
        fixed.push_str(before);
        let numbers: Vec<String> = ranges.iter().flat_map(Range::numbers).collect();
        if let [only] = &numbers[..] {
            fixed.push_str(only);
            continue;
        }
        let between: &str = &std::mem::take(&mut fixed);
        names = (names.iter())
            .flat_map(|stem| numbers.iter().map(move |number| [stem, between, number].concat()))
            .collect();
    }
    fixed.push_str(tail);
    for name in &mut names {
        name.push_str(&fixed);
        check_name(name)?;
    }
    Ok(names)
}

/// Consecutive numbers, padded with zeros to the width in which the first was written.
struct Range {
    first: u64,
    last: u64,
    width: usize,
}

impl Range {
    fn parse(text: &str) -> Result<Self, HostlistError> {
        let text = text.trim();
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
        match number(low).zip(number(high)).filter(|(first, last)| first <= last) {
            None => Err(HostlistError::Range(text.to_owned())),
            Some((first, last)) if last - first >= MAX_RANGE => {
                Err(HostlistError::LongRange(text.to_owned()))
            }
            Some((first, last)) => Ok(Self { first, last, width: low.len() }),
        }
    }

    fn len(&self) -> u64 {
        self.last - self.first + 1
    }

    fn written(&self, number: u64) -> String {
        format!("{number:0width$}", width = self.width)
    }

    fn numbers(&self) -> impl Iterator<Item = String> {
        (self.first..=self.last).map(|number| self.written(number))
    }
}

/// A name split around its last number. `digits` is empty if the name has no number that a range
/// could hold.
#[derive(Clone, Copy)]
struct Numbered<'a> {
    prefix: &'a str,
    digits: &'a str,
    suffix: &'a str,
}

impl<'a> Numbered<'a> {
    fn split(name: &'a str) -> Self {
        const MAX_DIGITS: usize = 18;
        let (stem, suffix) =
            name.split_at(name.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
        let (prefix, digits) =
            stem.split_at(stem.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        if digits.len() > MAX_DIGITS {
            return Self { prefix: name, digits: "", suffix: "" };
        }
        Self { prefix, digits, suffix }
    }

    fn is_like(&self, other: &Self) -> bool {
        let numbered = !self.digits.is_empty() && !other.digits.is_empty();
        numbered && (self.prefix, self.suffix) == (other.prefix, other.suffix)
    }
}

fn ranges_of(family: &[Numbered]) -> String {
    let mut ranges: Vec<Range> = Vec::new();
    for Numbered { digits, .. } in family {
        match ranges.last_mut() {
            Some(range) if range.len() < MAX_RANGE && range.written(range.last + 1) == *digits => {
                range.last += 1;
            }
            _ => ranges.extend(Range::parse(digits)),
        }
    }
    let mut text = String::new();
    for range in &ranges {
        let comma = if text.is_empty() { "" } else { "," };
        let _ = write!(text, "{comma}{}", range.written(range.first));
        if range.len() > 1 {
            let _ = write!(text, "-{}", range.written(range.last));
        }
    }
    text
}

//! Styled lines that know their width, and tables made of them.

use anstyle::Style;
use lockstep_text::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

const GAP: usize = 2;

#[derive(Clone, Debug, Default)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn of(style: Style, text: impl AsRef<str>) -> Self {
        Self::default().and(style, text)
    }

    /// Adds text, which may be a user's.
    pub fn and(mut self, style: Style, text: impl AsRef<str>) -> Self {
        let text = printable(text.as_ref());
        match self.0.last_mut() {
            Some((last, run)) if *last == style => run.push_str(&text),
            _ => self.0.push((style, text)),
        }
        self
    }

    pub fn then(self, other: Self) -> Self {
        other.0.into_iter().fold(self, |line, (style, text)| line.and(style, text))
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    pub fn padded(self, width: usize) -> Self {
        let room = width.saturating_sub(self.width());
        self.and(PLAIN, " ".repeat(room))
    }

    /// At most `width` columns of it, ending in `…` if that is not all.
    pub fn clipped(self, width: usize) -> Self {
        if self.width() <= width {
            return self;
        }
        let mut used = 0;
        let mut fits = |c: &char| {
            used += c.width().unwrap_or(0);
            used < width
        };
        let runs =
            self.0.into_iter().map(|(it, text)| (it, text.chars().filter(&mut fits).collect()));
        Self(runs.collect()).and(PLAIN, if width > 0 { "…" } else { "" })
    }

    pub fn render(&self, has_colour: bool) -> String {
        let run = |(style, text): &(Style, String)| {
            let style = if has_colour { *style } else { PLAIN };
            format!("{style}{text}{style:#}")
        };
        self.0.iter().map(run).collect::<String>().trim_end().into()
    }
}

impl FromIterator<(Style, char)> for Line {
    fn from_iter<I: IntoIterator<Item = (Style, char)>>(cells: I) -> Self {
        cells.into_iter().fold(Self::default(), |line, (style, c)| line.and(style, c.to_string()))
    }
}

pub struct Column {
    title: &'static str,
    is_numeric: bool,
    /// When the table is too wide, columns go in rising order of this.
    worth: u8,
}

impl Column {
    pub const fn text(title: &'static str, worth: u8) -> Self {
        Self { title, is_numeric: false, worth }
    }

    pub const fn number(title: &'static str, worth: u8) -> Self {
        Self { title, is_numeric: true, worth }
    }
}

/// The heading and then each row, with as many columns as fit in `width`.
pub fn table<const N: usize>(
    columns: &[Column; N],
    rows: Vec<[Line; N]>,
    width: usize,
) -> Vec<Line> {
    let heading = columns.each_ref().map(|column| Line::of(DIM, column.title));
    let rows: Vec<_> = [heading].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|index| rows.iter().map(|row| row[index].width()).fold(0, usize::max));
    let mut shown: Vec<usize> = (0..N).filter(|&index| widths[index] > 0).collect();
    while shown.len() > 1 && shown.iter().map(|&it| widths[it] + GAP).sum::<usize>() - GAP > width {
        let least = shown.iter().copied().min_by_key(|&index| columns[index].worth);
        shown.retain(|&index| Some(index) != least);
    }
    let lay_out = |row: [Line; N]| {
        let cells = shown.iter().map(|&index| match (row[index].clone(), widths[index]) {
            (cell, width) if !columns[index].is_numeric => cell.padded(width),
            (cell, width) => Line::default().padded(width - cell.width()).then(cell),
        });
        cells.reduce(|line, cell| line.and(PLAIN, " ".repeat(GAP)).then(cell)).unwrap_or_default()
    };
    rows.into_iter().map(lay_out).collect()
}

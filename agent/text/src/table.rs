//! Text in aligned columns. Every table that a command prints is laid out here.
//!
//! Widths are in terminal columns, so wide characters line up. A cell's style is kept apart from
//! its text, so a user's text can be made [printable] without losing our own colours.

use std::fmt;
use std::iter::repeat_n;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use crate::terminal::{PLAIN, printable};

/// The content of one cell: pieces of text, each with a style.
#[derive(Clone, Debug, Default)]
pub struct Cell(Vec<(Style, String)>);

impl Cell {
    /// A cell in one style. The text may be a user's.
    pub fn styled(style: Style, text: impl AsRef<str>) -> Self {
        Self::default().and(style, text)
    }

    /// Appends a piece of text, which may be a user's.
    pub fn and(mut self, style: Style, text: impl AsRef<str>) -> Self {
        if !text.as_ref().is_empty() {
            self.0.push((style, printable(text.as_ref())));
        }
        self
    }

    fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(PLAIN, text)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(style, text)| write!(out, "{style}{text}{style:#}"))
    }
}

/// A column's title and layout. By default a column is as wide as its widest cell.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    title: &'a str,
    aligns_right: bool,
    min_width: usize,
    max_width: usize,
    hides_if_empty: bool,
}

impl<'a> Column<'a> {
    /// A column of text.
    pub const fn left(title: &'a str) -> Self {
        let (min_width, max_width) = (0, usize::MAX);
        Self { title, aligns_right: false, min_width, max_width, hides_if_empty: false }
    }

    /// A column of numbers.
    pub const fn right(title: &'a str) -> Self {
        Self { aligns_right: true, ..Self::left(title) }
    }

    /// Pads the column to at least this width.
    pub const fn min_width(self, min_width: usize) -> Self {
        Self { min_width, ..self }
    }

    /// A cell wider than this does not widen the column: it pushes only the rest of its own row.
    pub const fn max_width(self, max_width: usize) -> Self {
        Self { max_width, ..self }
    }

    /// Leaves the column out, title included, if all its cells are empty.
    pub const fn hide_if_empty(self) -> Self {
        Self { hides_if_empty: true, ..self }
    }
}

/// Rows under a heading, which is left out if no column has a title. Print it with `Display`.
pub struct Table<'a, const N: usize> {
    columns: [Column<'a>; N],
    rows: Vec<[Cell; N]>,
    heading_style: Style,
    indent: usize,
    gap: usize,
}

impl<'a, const N: usize> Table<'a, N> {
    /// A table with a plain heading, no indent, and two spaces between columns.
    pub fn new(
        columns: [Column<'a>; N],
        rows: impl IntoIterator<Item = [impl Into<Cell>; N]>,
    ) -> Self {
        let rows = rows.into_iter().map(|row| row.map(Into::into)).collect();
        Self { columns, rows, heading_style: PLAIN, indent: 0, gap: 2 }
    }

    /// Sets the style of the heading.
    pub fn heading_style(self, heading_style: Style) -> Self {
        Self { heading_style, ..self }
    }

    /// Sets the number of spaces before each line.
    pub fn indent(self, indent: usize) -> Self {
        Self { indent, ..self }
    }

    /// Sets the number of spaces between columns.
    pub fn gap(self, gap: usize) -> Self {
        Self { gap, ..self }
    }

    /// The heading and then each row, with no trailing spaces and no line ends.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let widths = std::array::from_fn(|index| self.column_width(index));
        let titles = self.columns.map(|column| Cell::styled(self.heading_style, column.title));
        let has_heading = self.columns.iter().any(|column| !column.title.is_empty());
        let heading = has_heading.then(|| self.line(&titles, &widths));
        heading.into_iter().chain(self.rows.iter().map(move |row| self.line(row, &widths)))
    }

    /// `None` if the column is hidden.
    fn column_width(&self, index: usize) -> Option<usize> {
        let column = &self.columns[index];
        let widths = || self.rows.iter().map(|row| row[index].width());
        if column.hides_if_empty && widths().all(|width| width == 0) {
            return None;
        }
        let least = column.min_width.max(column.title.width());
        Some(widths().filter(|&width| width <= column.max_width).fold(least, usize::max))
    }

    fn line(&self, cells: &[Cell; N], widths: &[Option<usize>; N]) -> String {
        let mut line = String::new();
        // Spaces are written only once text follows them.
        let mut spaces = self.indent;
        for ((cell, column), width) in cells.iter().zip(&self.columns).zip(widths) {
            let Some(width) = width else { continue };
            let padding = width.saturating_sub(cell.width());
            let (before, after) = if column.aligns_right { (padding, 0) } else { (0, padding) };
            spaces += before;
            if !cell.0.is_empty() {
                line.extend(repeat_n(' ', std::mem::take(&mut spaces)));
                line += &cell.to_string();
            }
            spaces += after + self.gap;
        }
        line
    }
}

impl<const N: usize> fmt::Display for Table<'_, N> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines().try_for_each(|line| writeln!(out, "{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::BOLD;

    #[test]
    fn wide_characters_and_colours_line_up() {
        let rows = [["模拟".into(), "7".into()], [Cell::styled(BOLD, "a\x1b[2J"), "1234".into()]];
        let table = Table::new([Column::left("NAME"), Column::right("N")], rows);
        assert_eq!(table.to_string(), "NAME      N\n模拟      7\n\x1b[1ma?[2J\x1b[0m  1234\n");
    }

    #[test]
    fn empty_columns_are_hidden_only_on_request() {
        let columns = [Column::left("A").hide_if_empty(), Column::left("B"), Column::left("C")];
        assert_eq!(Table::new(columns, [["", "bb", ""]]).to_string(), "B   C\nbb\n");
    }

    #[test]
    fn an_oversized_cell_pushes_only_its_own_row() {
        let columns = [Column::left("").min_width(2).max_width(3), Column::left("")];
        let table = Table::new(columns, [["a", "1"], ["abcde", "2"]]).indent(1).gap(1);
        assert_eq!(table.to_string(), " a  1\n abcde 2\n");
    }

    #[test]
    fn a_column_can_be_wider_than_format_will_pad() {
        let hosts = "n".repeat(70_000);
        let table = Table::new([Column::left("A"), Column::left("B")], [[&*hosts, "1"]]);
        assert!(table.lines().all(|line| line.len() == 70_003));
    }
}

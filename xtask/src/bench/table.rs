//! Results as Markdown tables that also read well in a terminal.

use std::fmt;

pub struct ResultTable {
    caption: String,
    /// The header comes first.
    rows: Vec<Vec<String>>,
}

impl ResultTable {
    pub fn new(caption: impl Into<String>, header: &[&str]) -> Self {
        Self { caption: caption.into(), rows: vec![header.iter().map(|&it| it.into()).collect()] }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    /// Adds a row. Missing cells are left blank.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells = cells.into_iter().chain(std::iter::repeat(String::new()));
        self.rows.push(cells.take(self.rows[0].len()).collect());
    }
}

impl fmt::Display for ResultTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<usize> = (0..self.rows[0].len()).filter_map(width).collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
        writeln!(f, "{}\n", self.caption)?;
        for row in [&self.rows[0], &rule].into_iter().chain(&self.rows[1..]) {
            for (cell, width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

/// A quantity's name, its value, and the verdict on it.
pub type QuantityRow = [String; 3];

/// A target, and whether it was reached.
pub fn verdict(target: impl fmt::Display, is_met: bool) -> String {
    format!("{target}: {}", if is_met { "met" } else { "MISSED" })
}

pub fn percent(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_short_rows_are_padded() {
        let mut table = ResultTable::new("Steps", &["a", "b"]);
        table.row(["2 µs".into()]);
        assert_eq!(table.to_string(), "Steps\n\n| a    | b |\n| ---- | - |\n| 2 µs |   |\n");
    }
}

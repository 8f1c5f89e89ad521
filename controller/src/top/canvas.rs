//! Stacks lines and tables down the screen, and fits each to its width.

use lockstep_text::terminal::printable;
use ratatui::buffer::Buffer;
use ratatui::layout::{Alignment, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, StatefulWidget, Table, TableState, Widget};

const COLUMN_GAP: usize = 2;
const SELECTION_MARK: &str = "> ";

/// Text that may be a user's, with nothing in it that a terminal would act on.
pub fn span(text: impl AsRef<str>) -> Span<'static> {
    Span::raw(printable(text.as_ref()))
}

/// A column of a table that may be too wide for the terminal.
#[derive(Clone, Copy)]
pub struct TopColumn {
    pub title: &'static str,
    pub alignment: Alignment,
    /// The columns with the lowest priority are the first to be left out.
    priority: u8,
}

impl TopColumn {
    pub const fn left(title: &'static str, priority: u8) -> Self {
        Self { title, alignment: Alignment::Left, priority }
    }

    pub const fn right(title: &'static str, priority: u8) -> Self {
        Self { title, alignment: Alignment::Right, priority }
    }
}

/// The part of an area that is not yet drawn on. Whatever does not fit is left out.
pub struct Canvas<'a> {
    area: Rect,
    buffer: &'a mut Buffer,
}

impl<'a> Canvas<'a> {
    pub fn new(area: Rect, buffer: &'a mut Buffer) -> Self {
        Self { area, buffer }
    }

    pub fn width(&self) -> usize {
        self.area.width.into()
    }

    /// The number of rows that are left.
    pub fn height(&self) -> usize {
        self.area.height.into()
    }

    /// Draws a line, which ends in `…` if it is too long.
    pub fn line<'t>(&mut self, line: impl Into<Line<'t>>) {
        let (line, area) = (line.into(), self.take(1));
        let is_cut = line.width() > self.width();
        line.render(area, self.buffer);
        if is_cut {
            Line::raw("…").right_aligned().render(area, self.buffer);
        }
    }

    pub fn blank(&mut self) {
        self.take(1);
    }

    /// Draws a table with as many columns as fit. With a selection, it shows that row's page.
    pub fn table<const N: usize>(
        &mut self,
        columns: &[TopColumn; N],
        rows: &[[Line; N]],
        selected: Option<usize>,
    ) {
        let widths: [usize; N] = std::array::from_fn(|index| {
            rows.iter().map(|row| row[index].width()).fold(columns[index].title.len(), usize::max)
        });
        let margin = if selected.is_some() { SELECTION_MARK.len() } else { 0 };
        let room = self.width().saturating_sub(margin) + COLUMN_GAP;
        let mut shown: Vec<usize> = (0..N).filter(|&index| widths[index] > 0).collect();
        while shown.len() > 1
            && shown.iter().map(|&it| widths[it] + COLUMN_GAP).sum::<usize>() > room
        {
            let lowest = shown.iter().copied().min_by_key(|&index| columns[index].priority);
            shown.retain(|&index| Some(index) != lowest);
        }

        let heading = columns.map(|column| Line::from(column.title.dim()));
        let mut rows = [&heading].into_iter().chain(rows).map(|cells| {
            Row::new(shown.iter().map(|&it| cells[it].clone().alignment(columns[it].alignment)))
        });
        let heading = rows.next().unwrap_or_default();
        let rows: Vec<Row> = rows.collect();
        let page = self.height().saturating_sub(1).max(1);
        let first = selected.unwrap_or(0) / page * page;
        let area = self.take(rows.len() + 1);
        let table = Table::new(rows, shown.iter().map(|&index| widths[index] as u16))
            .header(heading)
            .column_spacing(COLUMN_GAP as u16)
            .highlight_symbol(SELECTION_MARK.bold());
        let mut state = TableState::new().with_offset(first).with_selected(selected);
        StatefulWidget::render(table, area, self.buffer, &mut state);
    }

    fn take(&mut self, rows: usize) -> Rect {
        let taken = Rect { height: rows.min(self.height()) as u16, ..self.area };
        self.area =
            Rect { y: taken.bottom(), height: self.area.height - taken.height, ..self.area };
        taken
    }
}

//! The table of the MPI functions that took the most time.

use lockstep_model::{CallSum, FunctionSum};
use lockstep_text::figures::{bytes, percent, seconds};
use lockstep_text::table::{Cell, Column};
use lockstep_text::terminal::fit;

use super::page::TextPage;
use crate::figures::count_with;

/// The number of functions that get a row of their own, if the rest must share one.
const MAX_ROWS: usize = 6;

const COLUMNS: [Column; 5] = [
    Column::left("All ranks").min_width(28),
    Column::right("calls").min_width(16),
    Column::right("time").min_width(11),
    Column::right("share").min_width(9),
    Column::right("sent").min_width(12),
];

pub fn table(page: &mut TextPage, functions: &[FunctionSum]) {
    if functions.is_empty() {
        return;
    }
    // A last row for the other functions saves space only if there are at least two of them.
    let listed = if functions.len() > MAX_ROWS + 1 { MAX_ROWS } else { functions.len() };
    let (listed, others) = functions.split_at(listed);
    let total = |functions: &[FunctionSum]| functions.iter().map(|it| it.calls).sum::<CallSum>();
    let all = total(functions);
    let mut row = |name: String, sum: CallSum| {
        let calls = page.mark(sum.count_accuracy, count_with(sum.count, sum.count_accuracy));
        let time = page.mark(sum.time_accuracy, seconds(sum.time_s));
        let share = match all.time_s > 0.0 {
            true => page.mark(all.time_accuracy.of_ratio(), percent(sum.time_s / all.time_s)),
            false => "-".into(),
        };
        let sent = sum.bytes.map_or("-".into(), |sent| page.mark(sum.count_accuracy, bytes(sent)));
        [name, calls, time, share, sent].map(Cell::from)
    };
    let mut rows: Vec<_> = listed.iter().map(|it| row(fit(&it.name, 28), it.calls)).collect();
    if !others.is_empty() {
        rows.push(row(format!("{} others", others.len()), total(others)));
    }
    page.table(COLUMNS, rows);
}

//! The comparison of two runs as text.

use anstyle::{AnsiColor, Style};
use lockstep_text::table::{Cell, Column};
use lockstep_text::terminal::{ALERT, BOLD, PLAIN, fit};

use super::page::TextPage;
use crate::compare::{ComparedFigure, Comparison};

const MAX_FUNCTIONS: usize = 6;
const GOOD: Style = AnsiColor::Green.on_default().bold();

/// Two runs side by side, as `lockstep report --compare` prints them.
pub fn of_comparison(comparison: &Comparison) -> String {
    let (before, after) = (fit(&comparison.before, 32), fit(&comparison.after, 32));
    let mut page = TextPage::new(&format!("{BOLD}{before}{BOLD:#} → {BOLD}{after}{BOLD:#}"));
    for job in &comparison.changes {
        page.blank();
        page.paragraph(&fit(&job.name, 11), &job.verdict);
        for (label, problems) in
            [("Solved", &job.solved), ("Remaining", &job.remaining), ("New", &job.introduced)]
        {
            let titles: Vec<_> = problems.iter().map(|problem| problem.title()).collect();
            page.paragraph(label, &titles.join("; "));
        }
        table(&mut page, "", &job.figures);
        table(
            &mut page,
            "Time of the mean rank in",
            &job.calls[..job.calls.len().min(MAX_FUNCTIONS)],
        );
        page.blank();
        page.caveats(&job.notes);
    }
    page.caveats(&comparison.notes);
    page.finish()
}

fn table(page: &mut TextPage, heading: &str, figures: &[ComparedFigure]) {
    if figures.is_empty() {
        return;
    }
    let mut rows = Vec::new();
    for figure in figures {
        let [before, after, change] = figure.cells();
        let style = figure.is_better().map_or(PLAIN, |is| if is { GOOD } else { ALERT });
        rows.push([
            fit(&figure.name, 27).into(),
            before.into(),
            after.into(),
            Cell::styled(style, change),
        ]);
        page.uses(figure.accuracy());
        if figure.has_range() {
            page.uses_range();
        }
    }
    let columns = [
        Column::left(heading).min_width(27),
        Column::right("first").min_width(15),
        Column::right("second").min_width(15),
        Column::right("change").min_width(19),
    ];
    page.table(columns, rows);
}

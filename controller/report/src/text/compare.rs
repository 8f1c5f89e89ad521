//! Two runs, side by side.

use anstyle::{AnsiColor, Style};
use lockstep_text::terminal::fit;

use super::page::{ALERT, BOLD, DIM, TextPage};
use crate::compare::{ComparedFigure, Comparison};

const CALLS: usize = 6;
const GOOD: Style = AnsiColor::Green.on_default().bold();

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
        table(&mut page, "Time of the mean rank in", &job.calls[..job.calls.len().min(CALLS)]);
        page.blank();
        job.notes.iter().for_each(|note| page.caveat(note));
    }
    comparison.notes.iter().for_each(|note| page.caveat(note));
    page.finish()
}

fn table(page: &mut TextPage, heading: &str, figures: &[ComparedFigure]) {
    if !figures.is_empty() {
        page.blank();
        page.line(format!(
            "{DIM}{heading:<28}{:>14}{:>14}{:>20}{DIM:#}",
            "first", "second", "change"
        ));
    }
    for figure in figures {
        let ([before, after, change], name) = (figure.cells(), fit(&figure.name, 28));
        page.uses(figure.accuracy());
        let style = figure.is_better().map_or(Style::new(), |is| if is { GOOD } else { ALERT });
        page.line(format!("{name:<28}{before:>14}{after:>14}{style}{change:>20}{style:#}"));
    }
}

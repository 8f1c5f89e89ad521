//! The page that compares two runs.

use lockstep_model::Accuracy;
use lockstep_text::figures::seconds;
use lockstep_text::terminal::fit;
use maud::{Markup, html};

use super::chart::{bar, key};
use super::document::document;
use super::elements::{caveats, facts, long_table, name, section};
use crate::compare::{ComparedFigure, Comparison, JobChange};

/// The page for a comparison, with an article for each pair of jobs.
pub fn of_comparison(comparison: &Comparison) -> String {
    let runs = [("First run", name(&comparison.before)), ("Second run", name(&comparison.after))];
    let body = html! {
        (caveats(&comparison.notes))
        @for change in &comparison.changes {
            article {
                header {
                    p.brand { "Lockstep comparison" }
                    h1 { (name(&change.name)) }
                    (facts(runs.clone()))
                }
                (verdict(change))
                (figures("The run", "Figure", &change.figures))
                (figures("Calls", "Time of the mean rank in", &change.calls))
            }
        }
    };
    document(&format!("{} → {}", comparison.before, comparison.after), body)
}

fn verdict(change: &JobChange) -> Markup {
    let is_better = change.figures.first().filter(|_| change.notes.is_empty());
    let is_better = is_better.and_then(ComparedFigure::is_better);
    let longest_s = change.splits.iter().map(|split| split.total()).fold(0.0, f64::max);
    let accuracy =
        Accuracy::exact_if(change.calls.iter().all(|it| it.accuracy() == Accuracy::Exact));
    let problems = [
        ("Solved", "good", &change.solved),
        ("Remaining", "", &change.remaining),
        ("New", "bad", &change.introduced),
    ];
    html! {
        section.verdict.good[is_better == Some(true)].warn[is_better == Some(false)] {
            h2 { (change.verdict) }
            @if longest_s > 0.0 {
                .runs {
                    @for (label, split) in ["First", "Second"].into_iter().zip(change.splits) {
                        span { (label) } (bar(split, longest_s, accuracy)) span { (seconds(split.total())) }
                    }
                }
                (key(change.splits.into_iter().sum(), None, html! { li { "(the mean rank)" } }))
            }
            @for (label, class, problems) in problems {
                @for problem in problems {
                    p.problem { span class={ "tag " (class) } { (label) } " " (problem.title()) }
                }
            }
            (caveats(&change.notes))
        }
    }
}

fn figures(title: &str, heading: &str, figures: &[ComparedFigure]) -> Markup {
    let row = |figure: &ComparedFigure| {
        let ([before, after, change], is_better) = (figure.cells(), figure.is_better());
        html! {
            td { (fit(&figure.name, 40)) }
            td.n { (before) }
            td.n { (after) }
            td.n.good[is_better == Some(true)].bad[is_better == Some(false)] { (change) }
        }
    };
    let table = long_table(&[heading, ">First", ">Second", ">Change"], figures.iter().map(row));
    html! { @if !figures.is_empty() { (section(title, Accuracy::Exact, "", html! { .even { (table) } })) } }
}

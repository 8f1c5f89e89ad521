//! The HTML elements that sections share: headings, tables and lists of figures.

use lockstep_model::Accuracy;
use lockstep_text::terminal::fit;
use maud::{Markup, html};

/// A user's text, made printable and cut to fit on a line.
pub fn name(text: &str) -> String {
    fit(text, 120)
}

/// A section whose title is tagged unless `accuracy` is exact. `lead` is a sentence on how to read
/// it.
pub fn section(title: &str, accuracy: Accuracy, lead: &str, body: Markup) -> Markup {
    html! {
        section {
            h2 {
                (title)
                @match accuracy {
                    Accuracy::Exact => {},
                    Accuracy::Estimated => { " " span.tag { "estimated" } },
                    Accuracy::Incomplete => { " " span.tag { "incomplete" } },
                }
            }
            @if !lead.is_empty() { p.lead { (lead) } }
            (body)
        }
    }
}

/// A section with no data, and a sentence that says why.
pub fn absent(title: &str, why: &str) -> Markup {
    section(title, Accuracy::Exact, why, html! {})
}

pub fn caveats(caveats: &[String]) -> Markup {
    html! { @for caveat in caveats { p.caveat { (fit(caveat, 500)) } } }
}

/// A table. A heading that begins with `>` makes its column right-aligned, for numbers.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Markup>) -> Markup {
    html! {
        .scroll { table {
            thead { tr {
                @for heading in headings {
                    th.n[heading.starts_with('>')] { (heading.trim_start_matches('>')) }
                }
            } }
            tbody { @for row in rows { tr { (row) } } }
        } }
    }
}

/// A table that shows its first rows, and folds up to 500 more behind a click.
pub fn long_table(headings: &[&str], mut rows: impl ExactSizeIterator<Item = Markup>) -> Markup {
    const OPEN: usize = 10;
    const FOLDED: usize = 500;
    let open = if rows.len() > OPEN + 2 { OPEN } else { rows.len() };
    html! {
        (table(headings, rows.by_ref().take(open)))
        @if rows.len() > 0 {
            details {
                summary { (rows.len()) " more" }
                (table(headings, rows.by_ref().take(FOLDED)))
                @if rows.len() > 0 { p.lead { "The JSON report has the last " (rows.len()) "." } }
            }
        }
    }
}

/// A row of figures, each under its label.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { dl.facts { @for (label, value) in facts { div { dt { (label) } dd { (value) } } } } }
}

//! The pieces that every section is made of.

use lockstep_model::Accuracy;
use lockstep_text::terminal::fit;
use maud::{Markup, html};

/// A user's text, at a length that a line can hold.
pub fn name(text: &str) -> String {
    fit(text, 120)
}

/// A titled section. `lead` says how to read it.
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

/// A section for which nothing was recorded.
pub fn absent(title: &str, why: &str) -> Markup {
    section(title, Accuracy::Exact, why, html! {})
}

pub fn caveats(caveats: &[String]) -> Markup {
    html! { @for caveat in caveats { p.caveat { (fit(caveat, 500)) } } }
}

/// A heading that begins with `>` is that of a column of figures.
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

/// A table of its first rows, with more behind a click.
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

/// Labelled figures in a row.
pub fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { dl.facts { @for (label, value) in facts { div { dt { (label) } dd { (value) } } } } }
}

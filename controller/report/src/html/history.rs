//! The page that ranks a site's waste.

use lockstep_model::{Accuracy, Grouping, History, HistoryRow};
use maud::{Markup, html};

use super::document::document;
use super::elements::{long_table, section};
use crate::history::{cells, headline};

/// One page with a section for each ranking of the same jobs. `period` says which those are.
pub fn of_histories(histories: &[History], period: &str) -> String {
    let body = html! {
        header {
            p.brand { "Lockstep history" }
            h1 { "Wasted core time" }
            p.lead { (period) }
        }
        @if let Some(first) = histories.first() {
            section.verdict { h2 { (headline(&first.total)) } }
        }
        @for history in histories.iter().filter(|it| !it.rows.is_empty()) { (ranking(history)) }
    };
    document("Wasted core time", body)
}

fn ranking(history: &History) -> Markup {
    let is_by_job = history.by == Grouping::Job;
    let name = history.by.name();
    let key = name[..1].to_uppercase() + &name[1..];
    let which: &[&str] = if is_by_job { &["User", "Program"] } else { &[">Jobs"] };
    let has_lending = history.total.lent_core_hours + history.total.borrowed_core_hours > 0.0;
    let lending: &[&str] = if has_lending { &[">Lent", ">Borrowed", ">Slowdown"] } else { &[] };
    let hours = [">Core-hours", ">Useful", ">Wasted", ">Hung"];
    let headings = [&[&*key], which, &hours, lending, &["Main cause"]].concat();
    let row = |row: &HistoryRow| {
        let [key, user, program, jobs, hours, useful, wasted, hung, lending @ .., cause] =
            cells(row);
        html! {
            td { (key) }
            @if is_by_job { td { (user) } td { (program) } } @else { td.n { (jobs) } }
            td.n { (hours) } td.n { (useful) } td.n { (wasted) } td.n { (hung) }
            @if has_lending { @for cell in lending { td.n { (cell) } } }
            td { (cause) }
        }
    };
    let lead = match history.omitted {
        0 => String::new(),
        omitted => format!("{omitted} that wasted less are left out."),
    };
    let table = long_table(&headings, history.rows.iter().map(row));
    section(&format!("By {name}"), Accuracy::Exact, &lead, table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_stays_text() {
        let row = HistoryRow { key: "<b>".into(), jobs: 1, ..HistoryRow::default() };
        let history =
            History { by: Grouping::Program, rows: vec![row.clone()], omitted: 0, total: row };
        assert!(of_histories(&[history], "").contains("<td>&lt;b&gt;</td>"));
    }
}

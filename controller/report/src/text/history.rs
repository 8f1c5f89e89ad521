//! A ranking of waste as a table.

use lockstep_model::History;
use lockstep_text::table::{Column, Table};
use lockstep_text::terminal::BOLD;

use crate::history::{cells, headline};

/// The table that `lockstep history` prints.
pub fn of_history(history: &History) -> String {
    let headline = headline(&history.total) + "\n";
    if history.rows.is_empty() {
        return headline;
    }
    let key = history.by.name().to_uppercase();
    let columns = [
        Column::left(&key),
        Column::left("USER").hide_if_empty(),
        Column::left("PROGRAM").hide_if_empty(),
        Column::right("JOBS"),
        Column::right("CORE-HOURS"),
        Column::right("USEFUL"),
        Column::right("WASTED"),
        Column::right("HUNG").hide_if_empty(),
        Column::right("LENT").hide_if_empty(),
        Column::right("BORROWED").hide_if_empty(),
        Column::right("SLOWDOWN").hide_if_empty(),
        Column::left("MAIN CAUSE"),
    ];
    let table = Table::new(columns, history.rows.iter().map(cells)).heading_style(BOLD);
    let more = match history.omitted {
        0 => String::new(),
        omitted => format!("{omitted} more; --limit shows them\n"),
    };
    format!("{table}{more}\n{headline}")
}

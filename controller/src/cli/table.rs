//! Plain columns, as `squeue` and `sinfo` print them.

use lockstep_text::printable;

/// Each column is as wide as its longest cell. Cells may hold users' text.
pub fn render<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let cells = rows.map(|row| row.map(|cell| printable(&cell)));
    let lines: Vec<[String; N]> = [heads.map(String::from)].into_iter().chain(cells).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| lines.iter().map(|it| it[at].chars().count()).max().unwrap_or(0));
    let line = |cells: &[String; N]| {
        let padded: Vec<String> =
            cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        padded.join("  ").trim_end().to_owned() + "\n"
    };
    lines.iter().map(line).collect()
}

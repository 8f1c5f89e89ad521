//! The conventions that the placement commands' output shares.

use lockstep_text::table::{Column, Table};
use lockstep_text::terminal::DIM;

/// The version of the JSON. It rises when a field is removed or changes its meaning.
pub const SCHEMA: u32 = 1;

/// An indented table under a dim heading.
pub fn table<const N: usize>(
    columns: [Column; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    Table::new(columns, rows).heading_style(DIM).indent(2).to_string()
}

/// The change from `base` to `value`, such as `-12.5%`. Empty if there is none.
pub fn change(value: f64, base: f64) -> String {
    if base > 0.0 && value != base {
        format!("{:+.1}%", (value / base - 1.0) * 100.0)
    } else {
        String::new()
    }
}

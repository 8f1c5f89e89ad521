//! The bar that shows how the ranks' time was divided.

use anstyle::{AnsiColor, Style};
use lockstep_model::{Accuracy, TimeShares};
use lockstep_text::figures::percent;
use lockstep_text::table::Cell;

use super::page::TextPage;

/// The name, glyph and colour of each part of the bar. The glyphs differ, so that the bar can be
/// read without colour.
const PARTS: [(&str, &str, Style); 3] = [
    ("compute", "█", AnsiColor::Green.on_default()),
    ("MPI", "▒", AnsiColor::Yellow.on_default()),
    ("frozen", "░", AnsiColor::Blue.on_default()),
];

/// Draws the bar. Rounding the parts' edges, not their lengths, makes them fill `width` exactly.
pub fn bar(shares: TimeShares, width: usize) -> Cell {
    let (mut bar, mut reach, mut drawn) = (Cell::default(), 0.0, 0);
    for ((_, glyph, style), share) in PARTS.into_iter().zip(in_order(shares)) {
        reach += share;
        let edge = ((reach * width as f64).round() as usize).clamp(drawn, width);
        bar = bar.and(style, glyph.repeat(edge - drawn));
        drawn = edge;
    }
    bar
}

/// Each part's glyph and name.
pub fn key() -> [String; 3] {
    PARTS.map(|(name, glyph, style)| format!("{style}{glyph}{style:#} {name}"))
}

/// The key with each part's share. Frozen time is left out if there was none.
pub fn key_with_shares(page: &mut TextPage, shares: TimeShares, accuracy: Accuracy) -> String {
    let parts = key().into_iter().zip(in_order(shares));
    let shown = parts.take(if shares.frozen > 0.0 { 3 } else { 2 });
    let entry = |(key, share)| format!("{key} {}", page.mark(accuracy, percent(share)));
    shown.map(entry).collect::<Vec<_>>().join("   ")
}

fn in_order(shares: TimeShares) -> [f64; 3] {
    [shares.compute, shares.mpi, shares.frozen]
}

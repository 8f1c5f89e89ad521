//! The bar that shows how the ranks' time was divided.

use anstyle::{AnsiColor, Style};
use lockstep_model::{Accuracy, TimeShares, TimeSum};
use lockstep_text::figures::percent;
use lockstep_text::table::Cell;

use super::page::TextPage;

/// The name, glyph and colour of each part of the bar. The glyphs differ, so that the bar can be
/// read without colour.
const PARTS: [(&str, &str, Style); 4] = [
    ("compute", "█", AnsiColor::Green.on_default()),
    ("MPI", "▒", AnsiColor::Yellow.on_default()),
    ("unknown", "?", AnsiColor::Magenta.on_default()),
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
fn labels() -> [String; 4] {
    PARTS.map(|(name, glyph, style)| format!("{style}{glyph}{style:#} {name}"))
}

/// The key to several bars.
pub fn key(has_unknown: bool) -> String {
    let parts = labels().into_iter().zip([true, true, has_unknown, true]);
    let shown = parts.filter_map(|(label, is_shown)| is_shown.then_some(label));
    shown.collect::<Vec<_>>().join("   ")
}

/// The key with each part's share. Unknown time is left out if it is negligible, and frozen time if
/// there was none.
pub fn key_with_shares(page: &mut TextPage, time: TimeSum, accuracy: Accuracy) -> String {
    let parts = labels().into_iter().zip(time.shares().into_iter().flat_map(in_order));
    let shown = parts.zip([true, true, time.shows_unknown(), time.frozen_s > 0.0]);
    let entries = shown.filter(|(_, is_shown)| *is_shown);
    let entry = |((key, share), _)| format!("{key} {}", page.mark(accuracy, percent(share)));
    entries.map(entry).collect::<Vec<_>>().join("   ")
}

fn in_order(shares: TimeShares) -> [f64; 4] {
    [shares.compute, shares.mpi, shares.unknown, shares.frozen]
}

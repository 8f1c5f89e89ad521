//! The bar that shows how the ranks' time was divided.

use anstyle::{AnsiColor, Style};
use lockstep_model::RankTotals;

use crate::report::JobReport;

/// The parts of a rank's time. Their glyphs differ, so that the bar reads without colour.
pub const PARTS: [(&str, &str, Style); 3] = [
    ("compute", "█", AnsiColor::Green.on_default()),
    ("MPI", "▒", AnsiColor::Yellow.on_default()),
    ("frozen", "░", AnsiColor::Blue.on_default()),
];

/// The fraction of the ranks' time in each of [`PARTS`], if they had any.
pub fn shares(job: &JobReport) -> Option<[f64; 3]> {
    let times: [fn(&RankTotals) -> f64; 3] = [RankTotals::useful_s, |r| r.mpi_s, |r| r.frozen_s];
    let sums = times.map(|time| job.ranks.iter().map(time).sum::<f64>());
    let all: f64 = sums.iter().sum();
    (all > 0.0).then(|| sums.map(|sum| sum / all))
}

/// Rounding the edges, and not the lengths, makes the parts fill `width` exactly.
pub fn bar(shares: [f64; 3], width: usize) -> String {
    let (mut reach, mut drawn) = (0.0, 0);
    let draw = |((_, glyph, style), share): (&(&str, &str, Style), f64)| {
        reach += share;
        let edge = ((reach * width as f64).round() as usize).clamp(drawn, width);
        format!("{style}{}{style:#}", glyph.repeat(edge - std::mem::replace(&mut drawn, edge)))
    };
    PARTS.iter().zip(shares).map(draw).collect()
}

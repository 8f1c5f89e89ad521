//! The glyphs, bars and shares that both the list and the detail use. All read without colour.

use lockstep_model::{Accuracy, Phase, TimeShares};
use lockstep_text::figures::percent;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

pub const ALERT: Style = Style::new().red().bold();

pub fn glyph(phase: Phase) -> Span<'static> {
    match phase {
        Phase::Computing => "█".green(),
        Phase::Communicating => "▒".cyan(),
        Phase::Waiting => "░".yellow(),
        Phase::Io => "D".magenta(),
        Phase::Frozen => "*".blue(),
        Phase::Idle => "z".into(),
        Phase::Starting => "s".dim(),
        Phase::Finished => "-".dim(),
    }
}

/// A stacked bar of compute, MPI, unknown and frozen time.
pub fn bar(shares: Option<TimeShares>, width: usize) -> Line<'static> {
    let Some(TimeShares { compute, mpi, unknown, .. }) = shares else { return Line::default() };
    let glyph_at = |cell: usize| match (cell as f64 + 0.5) / width as f64 {
        at if at < compute => glyph(Phase::Computing),
        at if at < compute + mpi => glyph(Phase::Waiting),
        at if at < compute + mpi + unknown => "?".magenta(),
        _ => glyph(Phase::Frozen),
    };
    (0..width).map(glyph_at).collect()
}

/// A percentage, marked if it is an estimate, or a dash if there is none yet.
pub fn share(value: Option<f64>, accuracy: Accuracy) -> String {
    match value {
        None => "-".into(),
        Some(value) if accuracy.is_exact() => percent(value),
        Some(value) => accuracy.of_ratio().mark(format!("{:.0}%", value * 100.0)),
    }
}

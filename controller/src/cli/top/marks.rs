//! The small pictures and figures that both views use. Each reads without colour.

use anstyle::{AnsiColor, Style};
use lockstep_model::Phase;
use lockstep_report::summary::figures::{percent, seconds};

use super::job::Shares;
use super::line::{DIM, Line, PLAIN};

pub const ALERT: Style = AnsiColor::Red.on_default().bold();

pub fn glyph(phase: Phase) -> (Style, char) {
    let (colour, glyph) = match phase {
        Phase::Computing => (AnsiColor::Green, '█'),
        Phase::Communicating => (AnsiColor::Cyan, '▒'),
        Phase::Waiting => (AnsiColor::Yellow, '░'),
        Phase::Io => (AnsiColor::Magenta, 'D'),
        Phase::Frozen => (AnsiColor::Blue, '*'),
        Phase::Idle => return (PLAIN, 'z'),
        Phase::Starting => return (DIM, 's'),
        Phase::Finished => return (DIM, '-'),
    };
    (colour.on_default(), glyph)
}

/// Compute, MPI and frozen time side by side.
pub fn bar(shares: Option<Shares>, width: usize) -> Line {
    let Some(Shares { compute, mpi, .. }) = shares else { return Line::default() };
    let phase_at = |cell: usize| match (cell as f64 + 0.5) / width as f64 {
        at if at < compute => Phase::Computing,
        at if at < compute + mpi => Phase::Waiting,
        _ => Phase::Frozen,
    };
    (0..width).map(phase_at).map(glyph).collect()
}

/// A share, marked if it is an estimate, or a dash if there is none yet.
pub fn share(value: Option<f64>, is_exact: bool) -> String {
    match value {
        None => "-".into(),
        Some(value) if is_exact => percent(value),
        Some(value) => format!("~{:.0}%", value * 100.0),
    }
}

/// Whole seconds, so that the figure keeps still.
pub fn age(value: f64) -> String {
    if value < 600.0 { format!("{} s", value as u64) } else { seconds(value) }
}

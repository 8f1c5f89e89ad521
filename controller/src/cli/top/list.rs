//! The table of jobs.

use lockstep_model::Phase;

use super::job::{Job, Shares};
use super::line::{Column, Line, PLAIN, table};
use super::marks::{ALERT, age, bar, glyph, share};

const COLUMNS: [Column; 11] = [
    Column::text("JOB", 10),
    Column::text("USER", 2),
    Column::text("PROGRAM", 8),
    Column::number("RANKS", 3),
    Column::number("TIME", 1),
    Column::text("", 0),
    Column::number("COMPUTE", 6),
    Column::number("MPI", 7),
    Column::number("FROZEN", 4),
    Column::number("EFFIC", 5),
    Column::text("NOW", 9),
];

/// The heading and a line for each job. With no `width`, nothing is cut and nothing is drawn.
pub fn lines(jobs: &[Job], width: Option<usize>) -> Vec<Line> {
    let name = |text: &str, least: usize| {
        let most = width.map_or(usize::MAX, |width| least + width.saturating_sub(80) / 5);
        Line::of(PLAIN, text).clipped(most)
    };
    let row = |job: &Job| {
        let part =
            |of: fn(Shares) -> f64, is_exact| Line::of(PLAIN, share(job.shares.map(of), is_exact));
        [
            name(&job.id, 20),
            name(&job.user, 8),
            name(job.program.as_deref().unwrap_or("-"), 10),
            Line::of(PLAIN, ranks(job)),
            Line::of(PLAIN, job.shares.map_or("-".into(), |_| age(job.wall_s))),
            bar(job.shares.filter(|_| width.is_some()), 12),
            part(|shares| shares.compute, job.exact),
            part(|shares| shares.mpi, job.exact),
            part(|shares| shares.frozen, true),
            Line::of(PLAIN, share(job.efficiency.map(|it| it.parallel), job.exact)),
            now(job),
        ]
    };
    table(&COLUMNS, jobs.iter().map(row).collect(), width.unwrap_or(usize::MAX))
}

/// Such as `64`, or `16/64` if only some are seen.
pub fn ranks(job: &Job) -> String {
    match job.world_size.filter(|&size| size as usize > job.ranks.len()) {
        Some(size) => format!("{}/{size}", job.ranks.len()),
        None => job.ranks.len().to_string(),
    }
}

/// What most of its ranks are doing. All are as wide, so that the columns keep still.
fn now(job: &Job) -> Line {
    let commonest = Phase::ALL.into_iter().rev().max_by_key(|&phase| job.count(phase));
    let line = match commonest.filter(|_| !job.ranks.is_empty()) {
        _ if job.stalled_s > 0.0 => Line::of(ALERT, "stalled"),
        Some(phase @ Phase::Communicating) => Line::of(glyph(phase).0, "messaging"),
        Some(phase) => Line::of(glyph(phase).0, phase.name()),
        None => Line::of(ALERT, "unseen"),
    };
    line.padded("computing".len())
}

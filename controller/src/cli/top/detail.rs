//! One job: its figures, a map of its ranks and its costliest calls.

use std::collections::VecDeque;
use std::slice;

use lockstep_model::{Phase, RankTotals};
use lockstep_report::summary::figures::{Trust, count, plural, seconds};

use super::job::{Call, Job, Shares};
use super::line::{BOLD, Column, DIM, Line, PLAIN, table};
use super::list;
use super::marks::{ALERT, age, bar, glyph, share};

const MOST_CALLS: usize = 8;
/// A phase that no more than one rank in this many is in shows, whatever shares its cell.
const RARE: usize = 50;

/// Each rank's phase at each refresh, the oldest first.
pub type History = VecDeque<Vec<Phase>>;

pub fn title(job: &Job) -> Line {
    let program = Line::of(BOLD, job.program.as_deref().unwrap_or("")).clipped(24);
    let ranks = if job.ranks.len() == 1 { "rank" } else { "ranks" };
    let (nodes, time) = (plural(job.nodes, "node"), age(job.wall_s));
    Line::of(BOLD, format!("job {}  ", job.id))
        .then(program)
        .and(PLAIN, format!("  {}  {} {ranks} on {nodes}  {time}", job.user, list::ranks(job)))
}

/// At most `height` lines, if that is not too few to say anything.
pub fn lines(job: &Job, history: &History, width: usize, height: usize) -> Vec<Line> {
    let mut lines = figures(job);
    lines.extend([Line::default(), legend(job, width)]);
    let room = height.saturating_sub(lines.len());
    let calls = job.calls.len().min(MOST_CALLS).min(room.saturating_sub(2) / 3);
    let room = room - if calls > 0 { calls + 2 } else { 0 };
    if job.ranks.len() < room {
        lines.extend((job.ranks.len() + 1 < room).then(Line::default));
        lines.extend(rank_rows(job, history, width));
    } else {
        lines.extend(map(job, width, room));
    }
    if calls > 0 {
        lines.push(Line::default());
        lines.extend(call_rows(&job.calls[..calls], width));
    }
    lines
}

fn figures(job: &Job) -> Vec<Line> {
    let labelled = |label: &str| Line::of(DIM, format!("{label:<12}"));
    let part = |value| share(Some(value), job.exact);
    let mut lines = Vec::new();
    if job.stalled_s > 0.0 {
        let text = format!("for {}: ask `lockstep why {}`", age(job.stalled_s), job.id);
        lines.push(Line::of(ALERT, format!("{:<12}{text}", "Stalled")));
    }
    if let Some(Shares { compute, mpi, frozen }) = job.shares {
        let (compute, mpi, frozen) = (part(compute), part(mpi), share(Some(frozen), true));
        let text = format!("  compute {compute}  MPI {mpi}  frozen {frozen}");
        lines.push(labelled("Time").then(bar(job.shares, 24)).and(PLAIN, text));
    }
    if let Some(it) = job.efficiency {
        let (balance, communication) = (part(it.load_balance), part(it.communication));
        let text = format!(" = load balance {balance} × communication {communication}");
        lines.push(labelled("Efficiency").and(BOLD, part(it.parallel)).and(PLAIN, text));
        lines.push(
            labelled("Straggler").then(match &job.straggler {
                Some(it) => Line::of(BOLD, format!("rank {}", it.rank))
                    .then(Line::of(PLAIN, format!(" on {}", it.host)).clipped(16))
                    .and(
                        PLAIN,
                        format!(" computes {}, the others {}", part(it.compute), part(it.others)),
                    ),
                None => Line::of(PLAIN, "none"),
            }),
        );
    }
    if job.unobserved > 0 {
        let text = format!("{} with MPI; the agent's log says why", job.unobserved);
        lines.push(labelled("Unobserved").and(PLAIN, text));
    }
    lines
}

fn legend(job: &Job, width: usize) -> Line {
    let entries = |name: fn(Phase) -> &'static str| {
        let usual = [Phase::Computing, Phase::Communicating, Phase::Waiting];
        let present = Phase::ALL.into_iter().filter(|it| usual.contains(it) || job.count(*it) > 0);
        let entry = |phase| {
            Line::from_iter([glyph(phase)])
                .and(PLAIN, format!(" {} {}  ", name(phase), job.count(phase)))
        };
        present.map(entry).fold(Line::default(), Line::then)
    };
    let full = Line::of(DIM, format!("{:<12}", "Now")).then(entries(Phase::name));
    let short = || entries(|phase| phase.name().get(..4).unwrap_or(phase.name()));
    if full.width() <= width + 2 { full } else { short() }
}

/// A line for each rank, with its latest phases.
fn rank_rows(job: &Job, history: &History, width: usize) -> Vec<Line> {
    const COLUMNS: [Column; 5] = [
        Column::number("RANK", 4),
        Column::text("NODE", 0),
        Column::number("COMPUTE", 2),
        Column::number("MPI", 1),
        Column::text("PHASES, NEWEST ON THE RIGHT", 3),
    ];
    let node = |rank: &RankTotals| Line::of(PLAIN, &rank.host).clipped(12);
    let nodes = job.ranks.iter().map(|rank| node(rank).width()).fold(4, usize::max);
    // The other columns and the gaps take 24.
    let length = width.saturating_sub(24 + nodes).max(1);
    let row = |(index, rank): (usize, &RankTotals)| {
        let shares = Shares::of(slice::from_ref(rank));
        let earlier = history.iter().skip(history.len().saturating_sub(length));
        [
            Line::of(PLAIN, rank.rank.to_string()),
            node(rank),
            Line::of(PLAIN, share(shares.map(|it| it.compute), rank.exact)),
            Line::of(PLAIN, format!("{:>5}", share(shares.map(|it| it.mpi), rank.exact))),
            earlier.filter_map(|phases| phases.get(index).copied()).map(glyph).collect(),
        ]
    };
    table(&COLUMNS, job.ranks.iter().enumerate().map(row).collect(), width)
}

/// All ranks in at most `height` lines, with as many to a cell as that takes.
fn map(job: &Job, width: usize, height: usize) -> Vec<Line> {
    let margin = job.ranks.iter().map(|rank| rank.rank).max().unwrap_or(0).to_string().len();
    let columns = 1 << width.saturating_sub(margin + 2).max(1).ilog2();
    let needed = |rows: usize| job.ranks.len().div_ceil(columns * rows.max(1)).max(1);
    let per_cell = if needed(height) == 1 { 1 } else { needed(height.saturating_sub(1)) };
    let cell = |ranks: &[RankTotals]| {
        let weight = |&phase: &Phase| {
            let here = ranks.iter().filter(|rank| rank.phase == phase).count();
            (here > 0 && job.count(phase) * RARE <= job.ranks.len(), here)
        };
        glyph(Phase::ALL.into_iter().max_by_key(weight).unwrap_or_default())
    };
    let row = |ranks: &[RankTotals]| {
        Line::of(DIM, format!("{:>margin$}  ", ranks[0].rank))
            .then(ranks.chunks(per_cell).map(cell).collect())
    };
    let mut lines: Vec<Line> = job.ranks.chunks(columns * per_cell).map(row).collect();
    let note = format!("{:margin$}  {per_cell} ranks to a cell; a rare phase wins its cell", "");
    lines.extend((per_cell > 1).then(|| Line::of(DIM, note)));
    lines
}

fn call_rows(calls: &[Call], width: usize) -> Vec<Line> {
    const COLUMNS: [Column; 5] = [
        Column::text("CALL", 4),
        Column::number("SHARE", 3),
        Column::text("", 0),
        Column::number("TIME", 1),
        Column::number("COUNT", 2),
    ];
    let row = |call: &Call| {
        let estimate = if call.exact { "" } else { "~" };
        let made = count(call.count, Trust::exact_if(call.exact));
        let cells = (call.share.clamp(0.0, 1.0) * 24.0).round() as usize;
        [
            Line::of(PLAIN, &call.function).clipped(28),
            Line::of(PLAIN, share(Some(call.share), call.exact)),
            std::iter::repeat_n(glyph(Phase::Waiting), cells).collect::<Line>().padded(24),
            Line::of(PLAIN, format!("{estimate}{}", seconds(call.time_s))),
            Line::of(PLAIN, format!("{}{made}", if call.at_least { "≥" } else { estimate })),
        ]
    };
    table(&COLUMNS, calls.iter().map(row).collect(), width)
}

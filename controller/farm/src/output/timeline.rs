//! The timeline of a run, `statistics.svg`: a row for each core, and a bar for each task.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::Result;
use lockstep_model::Efficiency;
use lockstep_sched::farm::{PoolCore, TaskId};
use lockstep_text::figures::{elapsed, plural};
use maud::{Markup, html};

use super::directory::{Outdir, replace};
use super::journal::TaskStatus;
use super::summary::FarmSummary;
use crate::input::commands::TaskList;

const LEFT: f64 = 130.0;
const TOP: f64 = 84.0;
const PLOT_WIDTH: f64 = 840.0;
const MAX_PLOT_HEIGHT: f64 = 640.0;
const MAX_ROW_HEIGHT: f64 = 36.0;
const LINE_HEIGHT: f64 = 12.0;
const LETTER_WIDTH: f64 = 6.7;
/// With more bars than this, adjacent short bars are merged so that a browser can open the file.
const MAX_BARS: usize = 10_000;
/// A task whose parallel efficiency is below this gets its own colour.
const WASTEFUL_BELOW: f32 = 0.5;

const INK: &str = "#1d2733";
const IDLE_FILL: &str = "#f3f4f6";

/// What a bar's colour says about its task.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BarKind {
    Done,
    Wasteful,
    Failed,
    TimedOut,
    Stopped,
}

impl BarKind {
    const ALL: [Self; 5] =
        [Self::Done, Self::Wasteful, Self::Failed, Self::TimedOut, Self::Stopped];

    const fn fill_and_name(self) -> (&'static str, &'static str) {
        match self {
            Self::Done => ("#8fbbe3", "done"),
            Self::Wasteful => ("#f3d27a", "done, mostly in MPI"),
            Self::Failed => ("#ee8577", "failed"),
            Self::TimedOut => ("#c9a3dd", "timed out"),
            Self::Stopped => ("#c4c8cc", "stopped"),
        }
    }
}

/// A rectangle of the timeline: one task's time on adjacent cores.
#[derive(Clone, Copy)]
struct TaskBar {
    task: TaskId,
    /// How many tasks were merged into this bar.
    tasks: u32,
    row: u32,
    rows: u32,
    start: f64,
    end: f64,
    efficiency: Option<f32>,
    kind: BarKind,
}

impl TaskBar {
    /// `pixel_s` is the number of seconds in one pixel of the time axis.
    fn draw(&self, commands: &TaskList, pixel_s: f64, row_height: f64) -> Markup {
        let (x, y) = (LEFT + self.start / pixel_s, TOP + f64::from(self.row) * row_height);
        let (seconds, height) = (self.end - self.start, f64::from(self.rows) * row_height);
        let width = seconds / pixel_s;
        let edge = (width.min(height) / 8.0).min(1.0);
        let (fill, status) = self.kind.fill_and_name();
        let label = match self.tasks {
            1 => commands.get(self.task).id.into(),
            many => plural(many as usize, "task"),
        };
        html! {
            rect x=(px(x)) y=(px(y)) width=(px(width.max(0.2))) height=(px(height))
                fill=(fill) stroke="#fff" stroke-width=(px(edge)) {
                title {
                    (label) ": " (status) ", " (elapsed(seconds))
                    @if let Some(efficiency) = self.efficiency.filter(|_| self.tasks == 1) {
                        (format!(", MPI efficiency {efficiency:.2}"))
                    }
                }
            }
            @if let Some(label) = fitted(&label, width - 6.0).filter(|_| height >= LINE_HEIGHT) {
                text x=(px(x + 3.0)) y=(px(y + height / 2.0 + 4.0))
                    font-family="monospace" pointer-events="none" { (label) }
            }
        }
    }
}

pub struct FarmTimeline {
    /// Each node's name and the row of its first core.
    nodes: Vec<(String, usize)>,
    rows: usize,
    bars: Vec<TaskBar>,
}

impl FarmTimeline {
    /// `nodes` gives each node's name and number of cores.
    pub fn new(nodes: impl Iterator<Item = (String, usize)>) -> Self {
        let mut timeline = Self { nodes: Vec::new(), rows: 0, bars: Vec::new() };
        for (name, cores) in nodes {
            timeline.nodes.push((name, timeline.rows));
            timeline.rows += cores;
        }
        timeline
    }

    pub fn add(
        &mut self,
        task: TaskId,
        cores: &[PoolCore],
        end: f64,
        seconds: f64,
        status: TaskStatus,
        efficiency: Option<Efficiency>,
    ) {
        let efficiency = efficiency.map(|efficiency| efficiency.parallel as f32);
        let is_wasteful = efficiency.is_some_and(|it| it < WASTEFUL_BELOW);
        let kind = match status {
            TaskStatus::Done if is_wasteful => BarKind::Wasteful,
            TaskStatus::Done => BarKind::Done,
            TaskStatus::Failed => BarKind::Failed,
            TaskStatus::Timeout => BarKind::TimedOut,
            TaskStatus::Unfinished => BarKind::Stopped,
        };
        let row = |core: &PoolCore| (self.nodes[core.node].1 + core.index) as u32;
        let start = (end - seconds).max(0.0);
        for run in cores.chunk_by(|above, below| row(above) + 1 == row(below)) {
            let (row, rows) = (row(&run[0]), run.len() as u32);
            self.bars.push(TaskBar { task, tasks: 1, row, rows, start, end, efficiency, kind });
        }
    }

    /// Writes the timeline under the first unused name of `statistics.svg`, `statistics_1.svg` and
    /// so on. Writes nothing if no task ran.
    pub fn save(&self, outdir: &Outdir, summary: &FarmSummary, commands: &TaskList) -> Result<()> {
        let names = (1..).map(|run| format!("statistics_{run}.svg"));
        let mut paths =
            ["statistics.svg".into()].into_iter().chain(names).map(|it| outdir.join(&it));
        match paths.find(|path| !path.exists()).filter(|_| !self.bars.is_empty()) {
            Some(path) => replace(&path, |file| self.draw(file, summary, commands)),
            None => Ok(()),
        }
    }

    /// Merges bars that follow each other on the same cores, less than `gap` seconds apart, until
    /// each lasts `shortest` seconds.
    fn merged(&self, shortest: f64, gap: f64) -> Vec<TaskBar> {
        let (mut bars, mut latest): (Vec<TaskBar>, HashMap<u32, usize>) = Default::default();
        for bar in &self.bars {
            match latest.get(&bar.row).map(|&index| &mut bars[index]) {
                Some(last)
                    if (last.rows, last.kind) == (bar.rows, bar.kind)
                        && bar.start - last.end < gap
                        && (last.end - last.start).max(bar.end - bar.start) < shortest =>
                {
                    (last.end, last.tasks) = (bar.end, last.tasks + 1);
                }
                _ => {
                    latest.insert(bar.row, bars.len());
                    bars.push(*bar);
                }
            }
        }
        bars
    }

    fn draw(
        &self,
        out: &mut dyn Write,
        summary: &FarmSummary,
        commands: &TaskList,
    ) -> io::Result<()> {
        let row_height = (MAX_PLOT_HEIGHT / self.rows as f64).min(MAX_ROW_HEIGHT);
        let pixel_s = summary.wall_s / PLOT_WIDTH;
        let shortest = (summary.wall_s * self.rows as f64 / MAX_BARS as f64).max(4.0 * pixel_s);
        let shortest = if self.bars.len() > MAX_BARS { shortest } else { 0.0 };

        // Bars of different kinds never merge, so there can be millions. Stream them into the frame
        // instead of building the whole document in memory.
        const END_TAG: &str = "</svg>";
        writeln!(out, "{}", self.frame(summary, row_height).0.trim_end_matches(END_TAG))?;
        for bar in self.merged(shortest, pixel_s) {
            writeln!(out, "{}", bar.draw(commands, pixel_s, row_height).0)?;
        }
        writeln!(out, "{END_TAG}")
    }

    /// The whole picture except for the bars.
    fn frame(&self, summary: &FarmSummary, row_height: f64) -> Markup {
        let plot_height = row_height * self.rows as f64;
        let (width, height) = (LEFT + PLOT_WIDTH + 30.0, (TOP + plot_height + 48.0).round());
        html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height)
                viewBox={ "0 0 " (width) " " (height) }
                font-family="sans-serif" font-size="11" fill=(INK) {
                rect width="100%" height="100%" fill="#fff" {}
                text x=(LEFT) y="26" font-size="16" font-weight="bold" {
                    (summary.counts.done) " of " (plural(summary.counts.total, "task")) " done"
                }
                text x=(LEFT) y="46" font-size="13" {
                    (summary.mode.name()) " mode · " (summary.figures())
                }
                rect x=(LEFT) y=(TOP) width=(PLOT_WIDTH) height=(px(plot_height))
                    fill=(IDLE_FILL) {}
                (self.legend())
                (self.core_axis(row_height))
                (time_axis(summary.wall_s, TOP + plot_height))
            }
        }
    }

    /// Explains the colours that occur.
    fn legend(&self) -> Markup {
        let occurs = |kind: &BarKind| self.bars.iter().any(|bar| bar.kind == *kind);
        let kinds = BarKind::ALL.into_iter().filter(occurs).map(BarKind::fill_and_name);
        let (mut keys, mut x) = (Vec::new(), LEFT);
        for (fill, name) in kinds.chain([(IDLE_FILL, "idle")]) {
            keys.push((x.round(), fill, name));
            x += 34.0 + name.len() as f64 * LETTER_WIDTH;
        }
        html! {
            @for (x, fill, name) in keys {
                rect x=(x) y="60" width="12" height="12" fill=(fill) stroke="#c4c8cc" {}
                text x=(x + 17.0) y="70" { (name) }
            }
        }
    }

    /// Names each node, and numbers as many of its cores as there is room for.
    fn core_axis(&self, row_height: f64) -> Markup {
        let step = ((LINE_HEIGHT / row_height).ceil() as usize).next_power_of_two();
        let ends = self.nodes.iter().skip(1).map(|(_, first)| *first).chain([self.rows]);
        let (mut labels, mut first_free_row) = (Vec::new(), 0);
        for ((name, first), end) in self.nodes.iter().zip(ends) {
            for row in (*first..end).step_by(step) {
                if row < first_free_row {
                    break;
                }
                first_free_row = row + step;
                labels.push((TOP + (row as f64 + 0.5) * row_height + 4.0, name, row - first));
            }
        }
        html! {
            text x=(LEFT - 6.0) y=(TOP - 6.0) text-anchor="end" { "core" }
            @for (y, name, core) in labels {
                text x=(LEFT - 6.0) y=(px(y)) text-anchor="end" { (core) }
                @if let Some(name) = fitted(name, LEFT - 40.0).filter(|_| core == 0) {
                    text x="8" y=(px(y)) font-weight="bold" { (name) }
                }
            }
        }
    }
}

/// An axis at height `y`, with a tick at each multiple of 1, 2 or 5 times a power of ten.
fn time_axis(wall_s: f64, y: f64) -> Markup {
    let (unit, in_seconds) = match wall_s {
        ..1.0 => ("milliseconds", 1e-3),
        ..600.0 => ("seconds", 1.0),
        ..36_000.0 => ("minutes", 60.0),
        _ => ("hours", 3600.0),
    };
    let length = wall_s / in_seconds;
    let decade = 10_f64.powf((length / 10.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|step| step * decade);
    let step = steps.into_iter().find(|step| length / step <= 10.0).unwrap_or(10.0 * decade);
    let ticks = (0..=10).map(|tick| f64::from(tick) * step).filter(|value| *value <= length);
    html! {
        @for value in ticks {
            @let x = px(LEFT + value / length * PLOT_WIDTH);
            path d={ "M" (x) " " (px(y)) "v5" } stroke=(INK) {}
            text x=(x) y=(px(y + 18.0)) text-anchor="middle" { ((value * 1e3).round() / 1e3) }
        }
        text x=(LEFT + PLOT_WIDTH / 2.0) y=(px(y + 36.0)) text-anchor="middle" { "time in " (unit) }
    }
}

/// A coordinate, to a hundredth of a pixel.
fn px(value: f64) -> String {
    format!("{value:.2}")
}

/// Shortens text to fit `width` pixels. It cuts the start, since ids differ most at their ends.
/// `None` if too little would be left.
fn fitted(text: &str, width: f64) -> Option<String> {
    let (room, letters) = ((width / LETTER_WIDTH) as usize, text.chars().count());
    if letters <= room {
        return Some(text.into());
    }
    let end = || text.chars().skip(letters + 1 - room).collect::<String>();
    (room >= 4).then(|| format!("…{}", end()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::FarmMode;
    use crate::output::summary::{CoreUsage, FarmStatus, TaskCounts};

    /// The timeline of `tasks` one-second tasks that run in turn on one core.
    fn svg(id: &str, tasks: u32) -> String {
        let mut commands = TaskList::default();
        commands.extend(format!("{id} 1 1").as_bytes(), |problem| panic!("{problem:?}"));
        let mut timeline = FarmTimeline::new([("n<1>".into(), 2)].into_iter());
        for end in 1..=tasks {
            timeline.add(
                TaskId(0),
                &[PoolCore { node: 0, index: 1 }],
                end.into(),
                1.0,
                TaskStatus::Done,
                None,
            );
        }
        let (counts, usage) = (TaskCounts::default(), CoreUsage::default());
        let summary =
            FarmSummary::new(FarmStatus::Done, FarmMode::Fork, 2, tasks.into(), counts, &usage);
        let mut text = Vec::new();
        timeline.draw(&mut text, &summary, &commands).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn bars_are_placed_by_time_and_names_are_escaped() {
        let svg = svg("<script>&", 2);
        assert!(svg.contains(r#"<rect x="550.00" y="120.00" width="420.00" height="36.00""#));
        assert!(svg.contains(">&lt;script&gt;&amp;</text>") && svg.contains(">n&lt;1&gt;<"));
        assert!(!svg.contains("<script"));
        assert!(svg.matches("</svg>").count() == 1 && svg.ends_with("</svg>\n"));
    }

    #[test]
    fn very_many_tasks_make_a_small_file() {
        assert!(svg("a", 200_000).len() < 100_000);
    }
}

//! The timeline of a run, `statistics.svg`: a row for each core, and a bar for each task.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::Result;
use lockstep_model::Efficiency;
use lockstep_sched::farm::{PoolCore, TaskId};
use lockstep_text::figures::{elapsed, plural};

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

/// The fill of each kind of bar, and its name in the legend.
const KINDS: [(&str, &str); 5] = [
    ("#8fbbe3", "done"),
    ("#f3d27a", "done, mostly in MPI"),
    ("#ee8577", "failed"),
    ("#c9a3dd", "timed out"),
    ("#c4c8cc", "stopped"),
];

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
    kind: u8,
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
        let kind = match status {
            TaskStatus::Done => u8::from(efficiency.is_some_and(|it| it < WASTEFUL_BELOW)),
            TaskStatus::Failed => 2,
            TaskStatus::Timeout => 3,
            TaskStatus::Unfinished => 4,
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
    fn joined(&self, shortest: f64, gap: f64) -> Vec<TaskBar> {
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
        let (plot_height, pixel) = (row_height * self.rows as f64, summary.wall_s / PLOT_WIDTH);
        let (width, height) = (LEFT + PLOT_WIDTH + 30.0, TOP + plot_height + 48.0);
        let (done, tasks) = (summary.counts.done, plural(summary.counts.total, "task"));
        writeln!(
            out,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height:.0}" viewBox="0 0 {width} {height:.0}" font-family="sans-serif" font-size="11" fill="#1d2733">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{LEFT}" y="26" font-size="16" font-weight="bold">{done} of {tasks} done</text>
<text x="{LEFT}" y="46" font-size="13">{} mode · {}</text>
<rect x="{LEFT}" y="{TOP}" width="{PLOT_WIDTH}" height="{plot_height:.2}" fill="#f3f4f6"/>"##,
            summary.mode.name(),
            summary.figures(),
        )?;
        self.draw_legend(out)?;
        self.draw_rows(out, row_height)?;
        draw_time_axis(out, summary.wall_s, TOP + plot_height)?;

        let shortest = (summary.wall_s * self.rows as f64 / MAX_BARS as f64).max(4.0 * pixel);
        let shortest = if self.bars.len() > MAX_BARS { shortest } else { 0.0 };
        for bar in self.joined(shortest, pixel) {
            let (x, y) = (LEFT + bar.start / pixel, TOP + f64::from(bar.row) * row_height);
            let (width, height) = ((bar.end - bar.start) / pixel, f64::from(bar.rows) * row_height);
            let label = match bar.tasks {
                1 => commands.get(bar.task).id.into(),
                many => plural(many as usize, "task"),
            };
            let ((fill, status), time) =
                (KINDS[usize::from(bar.kind)], elapsed(bar.end - bar.start));
            let efficiency = bar.efficiency.filter(|_| bar.tasks == 1);
            let efficiency = efficiency.map(|it| format!(", MPI efficiency {it:.2}"));
            let edge = (width.min(height) / 8.0).min(1.0);
            writeln!(
                out,
                r##"<rect x="{x:.2}" y="{y:.2}" width="{:.2}" height="{height:.2}" fill="{fill}" stroke="#fff" stroke-width="{edge:.2}"><title>{}: {status}, {time}{}</title></rect>"##,
                width.max(0.2),
                escaped(&label),
                efficiency.unwrap_or_default(),
            )?;
            if let Some(label) = fitted(&label, width - 6.0).filter(|_| height >= LINE_HEIGHT) {
                let (x, y) = (x + 3.0, y + height / 2.0 + 4.0);
                writeln!(
                    out,
                    r#"<text x="{x:.1}" y="{y:.1}" font-family="monospace" pointer-events="none">{label}</text>"#
                )?;
            }
        }
        writeln!(out, "</svg>")
    }

    fn draw_legend(&self, out: &mut dyn Write) -> io::Result<()> {
        let is_drawn = |kind| self.bars.iter().any(|bar| bar.kind == kind);
        let kinds = (0..).zip(KINDS).filter(|(kind, _)| is_drawn(*kind)).map(|(_, kind)| kind);
        let mut x = LEFT;
        for (fill, name) in kinds.chain([("#f3f4f6", "idle")]) {
            writeln!(
                out,
                r##"<rect x="{x:.0}" y="60" width="12" height="12" fill="{fill}" stroke="#c4c8cc"/>"##
            )?;
            writeln!(out, r#"<text x="{:.0}" y="70">{name}</text>"#, x + 17.0)?;
            x += 34.0 + name.len() as f64 * LETTER_WIDTH;
        }
        Ok(())
    }

    /// Names each node, and numbers as many of its cores as there is room for.
    fn draw_rows(&self, out: &mut dyn Write, row_height: f64) -> io::Result<()> {
        let step = ((LINE_HEIGHT / row_height).ceil() as usize).next_power_of_two();
        let ends = self.nodes.iter().skip(1).map(|(_, first)| *first).chain([self.rows]);
        let mut free_from = 0;
        writeln!(
            out,
            r#"<text x="{}" y="{}" text-anchor="end">core</text>"#,
            LEFT - 6.0,
            TOP - 6.0
        )?;
        for ((name, first), end) in self.nodes.iter().zip(ends) {
            for row in (*first..end).step_by(step) {
                if row < free_from {
                    break;
                }
                free_from = row + step;
                let y = TOP + (row as f64 + 0.5) * row_height + 4.0;
                let (x, core) = (LEFT - 6.0, row - first);
                writeln!(out, r#"<text x="{x}" y="{y:.1}" text-anchor="end">{core}</text>"#)?;
                if let Some(name) = fitted(name, LEFT - 40.0).filter(|_| core == 0) {
                    writeln!(out, r#"<text x="8" y="{y:.1}" font-weight="bold">{name}</text>"#)?;
                }
            }
        }
        Ok(())
    }
}

fn draw_time_axis(out: &mut dyn Write, wall_s: f64, y: f64) -> io::Result<()> {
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
    for value in (0..=10).map(|tick| f64::from(tick) * step).filter(|value| *value <= length) {
        let (x, value) = (LEFT + value / length * PLOT_WIDTH, (value * 1e3).round() / 1e3);
        writeln!(out, r##"<path d="M{x:.1} {y:.1}v5" stroke="#1d2733"/>"##)?;
        writeln!(
            out,
            r#"<text x="{x:.1}" y="{:.1}" text-anchor="middle">{value}</text>"#,
            y + 18.0
        )?;
    }
    let (x, y) = (LEFT + PLOT_WIDTH / 2.0, y + 36.0);
    writeln!(out, r#"<text x="{x}" y="{y:.1}" text-anchor="middle">time in {unit}</text>"#)
}

/// Escaped text that fits a width. Ids differ most at their ends, so the start is what goes.
fn fitted(text: &str, width: f64) -> Option<String> {
    let (room, letters) = ((width / LETTER_WIDTH) as usize, text.chars().count());
    if letters <= room {
        return Some(escaped(text));
    }
    let end = || text.chars().skip(letters + 1 - room).collect::<String>();
    (room >= 4).then(|| format!("…{}", escaped(&end())))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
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
    fn bars_stand_at_their_times_and_names_stay_text() {
        let svg = svg("<script>&", 2);
        assert!(svg.contains(r#"<rect x="550.00" y="120.00" width="420.00" height="36.00""#));
        assert!(svg.contains(">&lt;script&gt;&amp;</text>") && svg.contains(">n&lt;1&gt;<"));
        assert!(!svg.contains("<script"));
    }

    #[test]
    fn very_many_tasks_make_a_small_file() {
        assert!(svg("a", 200_000).len() < 100_000);
    }
}

//! What is on the screen, and how keys change it. Pure.

use std::collections::BTreeMap;

use lockstep_report::summary::figures::plural;

use super::detail::{self, History};
use super::job::Job;
use super::line::{BOLD, DIM, Line, PLAIN};
use super::marks::ALERT;
use super::{Scene, list};

const LONGEST_HISTORY: usize = 400;
/// Larger jobs are shown as a map, which has no history.
const MOST_RANKS_WITH_HISTORY: usize = 128;
const PAGE: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    PageUp,
    PageDown,
    Open,
    Back,
    Quit,
}

#[derive(Default)]
pub struct View {
    scene: Scene,
    /// Why the scene is out of date, if it is.
    failure: Option<String>,
    histories: BTreeMap<String, History>,
    /// By id, so that it stays on its job as others come and go.
    selected: Option<String>,
    is_open: bool,
}

impl View {
    pub fn new(scene: Scene, opened: Option<String>) -> Self {
        let mut view = Self { is_open: opened.is_some(), selected: opened, ..Self::default() };
        view.update(Ok(scene));
        view
    }

    pub fn update(&mut self, scene: Result<Scene, String>) {
        self.failure = scene.map(|scene| self.scene = scene).err();
        let mut before = std::mem::take(&mut self.histories);
        for job in self.scene.jobs.iter().filter(|it| it.ranks.len() <= MOST_RANKS_WITH_HISTORY) {
            let mut history = before.remove(&job.id).unwrap_or_default();
            history.retain(|phases| phases.len() == job.ranks.len());
            if self.failure.is_none() {
                history.push_back(job.ranks.iter().map(|rank| rank.phase).collect());
            }
            history.drain(..history.len().saturating_sub(LONGEST_HISTORY));
            self.histories.insert(job.id.clone(), history);
        }
    }

    fn position(&self) -> Option<usize> {
        self.scene.jobs.iter().position(|job| Some(&job.id) == self.selected.as_ref())
    }

    pub fn press(&mut self, key: Key) {
        let now = self.position().unwrap_or(0);
        let next = match key {
            Key::Up => now.saturating_sub(1),
            Key::Down => now + 1,
            Key::PageUp => now.saturating_sub(PAGE),
            Key::PageDown => now + PAGE,
            Key::Open | Key::Back | Key::Quit => now,
        };
        let job = self.scene.jobs.get(next).or(self.scene.jobs.last());
        self.selected = job.map(|job| job.id.clone());
        self.is_open = job.is_some() && key != Key::Back && (self.is_open || key == Key::Open);
    }

    /// Exactly `height` lines of at most `width` columns.
    pub fn lines(&self, width: usize, height: usize) -> Vec<Line> {
        let room = height.saturating_sub(3);
        let open = self.position().filter(|_| self.is_open).map(|it| &self.scene.jobs[it]);
        let (title, body) = match (open, &self.selected) {
            (Some(job), _) => {
                let history = self.histories.get(&job.id);
                (
                    detail::title(job),
                    detail::lines(job, history.unwrap_or(&History::new()), width, room),
                )
            }
            (None, Some(id)) if self.is_open => {
                (self.title(), vec![Line::of(PLAIN, format!("Job {id} has ended."))])
            }
            (None, _) => (self.title(), self.list(width, room)),
        };
        let mut lines = vec![title, self.warning()];
        lines.extend(body);
        lines.resize(height.saturating_sub(1), Line::default());
        lines.push(self.footer(open, width));
        lines.into_iter().take(height).map(|line| line.clipped(width)).collect()
    }

    fn title(&self) -> Line {
        let ranks = self.scene.jobs.iter().map(|job| job.ranks.len()).sum();
        let totals =
            format!("  {}, {}", plural(self.scene.jobs.len(), "job"), plural(ranks, "rank"));
        Line::of(BOLD, "lockstep top").and(PLAIN, totals)
    }

    fn warning(&self) -> Line {
        match (&self.failure, self.scene.warning()) {
            (Some(failure), _) => Line::of(ALERT, format!("Out of date: {failure}")),
            (None, warning) => Line::of(ALERT, warning.unwrap_or_default()),
        }
    }

    fn list(&self, width: usize, height: usize) -> Vec<Line> {
        if self.scene.jobs.is_empty() {
            return vec![Line::of(PLAIN, "No MPI job of yours is running. New ones appear here.")];
        }
        let selected = self.position().unwrap_or(0);
        let mut lines = list::lines(&self.scene.jobs, Some(width.saturating_sub(2))).into_iter();
        let heading = lines.next().map(|heading| Line::of(PLAIN, "  ").then(heading));
        let rows = height.saturating_sub(1).max(1);
        let shown = lines.enumerate().skip(selected / rows * rows).take(rows);
        let marked = shown
            .map(|(it, line)| Line::of(BOLD, if it == selected { "> " } else { "  " }).then(line));
        heading.into_iter().chain(marked).collect()
    }

    fn footer(&self, open: Option<&Job>, width: usize) -> Line {
        let keys = match self.is_open {
            true => [("↑↓", "other job"), ("Esc", "back"), ("q", "quit")],
            false => [("↑↓", "select"), ("Enter", "open"), ("q", "quit")],
        };
        let add = |line: Line, (key, action)| line.and(BOLD, key).and(DIM, format!(" {action}  "));
        let keys = keys.into_iter().fold(Line::default(), add);
        let is_exact =
            open.map_or_else(|| self.scene.jobs.iter().all(|it| it.exact), |it| it.exact);
        let note = Line::of(
            DIM,
            if is_exact { "since job start" } else { "since job start; ~ estimated" },
        );
        let room = width.saturating_sub(note.width());
        if keys.width() <= room { keys.padded(room).then(note) } else { keys }
    }
}

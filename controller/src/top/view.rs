//! The state of the live view, how keys change it, and how it is drawn. No I/O.

use std::collections::BTreeMap;

use lockstep_text::figures::plural;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Widget;

use super::canvas::{Canvas, span};
use super::detail::{self, PhaseHistory};
use super::job::TopJob;
use super::list;
use super::marks::ALERT;
use super::snapshot::TopSnapshot;

/// The number of refreshes for which the ranks' phases are remembered.
const MAX_HISTORY: usize = 400;
/// Larger jobs are shown as a map, which has no history.
const MAX_RANKS_WITH_HISTORY: usize = 128;
/// The number of jobs by which Page Up and Page Down move.
const PAGE: usize = 10;

/// What a key does to the selection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Up,
    Down,
    PageUp,
    PageDown,
    Open,
    Back,
}

#[derive(Default)]
pub struct TopView {
    snapshot: TopSnapshot,
    /// Why the latest refresh failed, if it did. The snapshot is then out of date.
    failure: Option<String>,
    histories: BTreeMap<String, PhaseHistory>,
    /// A job's id and not a row, so that the selection stays on its job as others come and go.
    selected: Option<String>,
    is_open: bool,
}

impl TopView {
    /// Starts at the list of jobs, or at the detail of the job `opened`.
    pub fn new(snapshot: TopSnapshot, opened: Option<String>) -> Self {
        let mut view = Self { is_open: opened.is_some(), selected: opened, ..Self::default() };
        view.update(Ok(snapshot));
        view
    }

    pub fn update(&mut self, snapshot: Result<TopSnapshot, String>) {
        self.failure = snapshot.as_ref().err().cloned();
        let Ok(snapshot) = snapshot else { return };
        let mut before = std::mem::take(&mut self.histories);
        for job in snapshot.jobs.iter().filter(|job| job.summary.ranks <= MAX_RANKS_WITH_HISTORY) {
            let mut history = before.remove(&job.id).unwrap_or_default();
            history.retain(|phases| phases.len() == job.summary.ranks);
            history.push_back(job.totals.ranks.iter().map(|rank| rank.phase).collect());
            history.drain(..history.len().saturating_sub(MAX_HISTORY));
            self.histories.insert(job.id.clone(), history);
        }
        self.snapshot = snapshot;
    }

    pub fn step(&mut self, step: Move) {
        let now = self.position().unwrap_or(0);
        let next = match step {
            Move::Up => now.saturating_sub(1),
            Move::Down => now + 1,
            Move::PageUp => now.saturating_sub(PAGE),
            Move::PageDown => now + PAGE,
            Move::Open | Move::Back => now,
        };
        let job = self.snapshot.jobs.get(next).or(self.snapshot.jobs.last());
        self.selected = job.map(|job| job.id.clone());
        self.is_open = job.is_some() && step != Move::Back && (self.is_open || step == Move::Open);
    }

    fn position(&self) -> Option<usize> {
        self.snapshot.jobs.iter().position(|job| Some(&job.id) == self.selected.as_ref())
    }

    fn title(&self) -> Line<'static> {
        let jobs = &self.snapshot.jobs;
        let ranks = jobs.iter().map(|job| job.summary.ranks).sum();
        let totals = format!("  {}, {}", plural(jobs.len(), "job"), plural(ranks, "rank"));
        "lockstep top".bold() + span(totals)
    }

    fn warning(&self) -> String {
        match &self.failure {
            Some(failure) => format!("Out of date: {failure}"),
            None => self.snapshot.warning().unwrap_or_default(),
        }
    }

    /// The keys, and a note on the figures if there is room for it.
    fn footer(&self, open: Option<&TopJob>, width: usize) -> Line<'static> {
        let keys = match self.is_open {
            true => [("↑↓", " other job  "), ("Esc", " back  "), ("q", " quit  ")],
            false => [("↑↓", " select  "), ("Enter", " open  "), ("q", " quit  ")],
        };
        let keys: Line =
            keys.into_iter().flat_map(|(key, action)| [key.bold(), action.dim()]).collect();
        let shown = open.map_or(&self.snapshot.jobs[..], std::slice::from_ref);
        let is_exact = shown.iter().all(|job| job.summary.accuracy.is_exact());
        let note = if is_exact { "since job start" } else { "since job start; ~ estimated" };
        match width.saturating_sub(keys.width()) {
            room if room >= note.len() => keys + format!("{note:>room$}").dim(),
            _ => keys,
        }
    }
}

impl Widget for &TopView {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let jobs = &self.snapshot.jobs;
        let open = self.position().filter(|_| self.is_open).map(|index| &jobs[index]);
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(area);
        Canvas::new(footer, buffer).line(self.footer(open, area.width.into()));

        let mut canvas = Canvas::new(body, buffer);
        canvas.line(open.map_or_else(|| self.title(), detail::title));
        canvas.line(span(self.warning()).style(ALERT));
        match (open, &self.selected) {
            (Some(job), _) => {
                let none = PhaseHistory::new();
                detail::draw(job, self.histories.get(&job.id).unwrap_or(&none), &mut canvas);
            }
            (None, Some(id)) if self.is_open => canvas.line(span(format!("Job {id} has ended."))),
            _ if jobs.is_empty() => {
                canvas.line("No MPI job of yours is running. New ones appear here.")
            }
            _ => list::draw(jobs, self.position().unwrap_or(0), &mut canvas),
        }
    }
}

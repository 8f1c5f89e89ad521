//! The event loop of the live view.
//!
//! Keys, signals and snapshots each have a thread, so that a slow daemon never delays a key.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{
    self, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH,
};
use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};

use super::screen::Screen;
use super::snapshot::{TopSnapshot, TopSource};
use super::view::{Move, TopView};

/// Faster refreshes would keep the agents from their work.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

enum TopEvent {
    Snapshot(Result<TopSnapshot, String>),
    Move(Move),
    Signal(Signal),
    Quit,
}

/// Shows `view`, and refreshes it every `interval`, until a key or a signal ends it.
pub fn watch(mut view: TopView, mut source: TopSource, interval: Duration) -> io::Result<()> {
    // The threads inherit the mask, so only `wait` receives these signals.
    let signals = SigSet::from_iter([SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH]);
    signals.thread_block()?;
    let mut screen = Screen::open()?;

    let (sender, events) = mpsc::sync_channel(1);
    forward(sender.clone(), move || signals.wait().map_or(TopEvent::Quit, TopEvent::Signal));
    forward(sender.clone(), next_key);
    forward(sender, move || {
        thread::sleep(interval.max(MIN_INTERVAL));
        TopEvent::Snapshot(source.fetch(None).map_err(|error| format!("{error:#}")))
    });
    loop {
        screen.draw(&view)?;
        match events.recv().unwrap_or(TopEvent::Quit) {
            TopEvent::Snapshot(snapshot) => view.update(snapshot),
            TopEvent::Move(step) => view.step(step),
            TopEvent::Signal(SIGWINCH) => screen.repaint()?,
            TopEvent::Signal(SIGCONT) => screen.enter()?,
            TopEvent::Signal(SIGTSTP) => screen.suspend()?,
            TopEvent::Signal(_) | TopEvent::Quit => return Ok(()),
        }
    }
}

/// Starts a thread that sends each event that `next` waits for.
fn forward(events: SyncSender<TopEvent>, mut next: impl FnMut() -> TopEvent + Send + 'static) {
    thread::spawn(move || while events.send(next()).is_ok() {});
}

/// Waits for a key that has a meaning.
fn next_key() -> TopEvent {
    loop {
        let Ok(event) = event::read() else { return TopEvent::Quit };
        if let Some(event) = event.as_key_press_event().and_then(meaning) {
            return event;
        }
    }
}

fn meaning(key: KeyEvent) -> Option<TopEvent> {
    let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
    Some(TopEvent::Move(match key.code {
        KeyCode::Char('d') if is_control => return Some(TopEvent::Quit),
        KeyCode::Char(_) if is_control => return None,
        KeyCode::Char('q' | 'Q') => return Some(TopEvent::Quit),
        KeyCode::Up | KeyCode::Char('k') => Move::Up,
        KeyCode::Down | KeyCode::Char('j') => Move::Down,
        KeyCode::PageUp => Move::PageUp,
        KeyCode::PageDown => Move::PageDown,
        KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => Move::Open,
        KeyCode::Esc | KeyCode::Backspace | KeyCode::Left | KeyCode::Char('h') => Move::Back,
        _ => return None,
    }))
}

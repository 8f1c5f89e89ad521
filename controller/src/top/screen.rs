//! Takes over the terminal, and restores it on exit, on Ctrl-Z and on a panic.

use std::io::{self, BufWriter, Stdout};
use std::mem::ManuallyDrop;

use nix::sys::signal::{Signal, raise};
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::terminal::{
    self, DisableLineWrap, EnableLineWrap, EnterAlternateScreen, LeaveAlternateScreen,
};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::widgets::Widget;
use ratatui::{Terminal, TerminalOptions, Viewport};

/// Holds a whole frame, so that a half-drawn screen is not seen.
const FRAME_BYTES: usize = 1 << 18;

/// The alternate screen. Dropping it restores the terminal.
pub struct Screen {
    /// Never dropped: ratatui's destructor panics if the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    original_modes: Termios,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let backend = CrosstermBackend::new(BufWriter::with_capacity(FRAME_BYTES, io::stdout()));
        let options = TerminalOptions { viewport: Viewport::Fixed(size()) };
        let mut screen = Self {
            terminal: ManuallyDrop::new(Terminal::with_options(backend, options)?),
            original_modes: tcgetattr(io::stdin())?,
            has_colour: anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never,
        };
        screen.enter()?;
        Ok(screen)
    }

    /// Sets the terminal up, again if need be, and makes the next frame repaint all of it.
    ///
    /// crossterm's raw mode is not used: it would keep Ctrl-C and Ctrl-Z from being signals.
    pub fn enter(&mut self) -> io::Result<()> {
        let mut modes = self.original_modes.clone();
        modes.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        modes.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        tcsetattr(io::stdin(), SetArg::TCSANOW, &modes)?;
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide, DisableLineWrap)?;
        self.repaint()
    }

    /// Makes the next frame repaint everything, at the terminal's present size.
    pub fn repaint(&mut self) -> io::Result<()> {
        self.terminal.resize(size())
    }

    /// Restores the terminal and stops this process. Returns when the process is continued.
    pub fn suspend(&mut self) -> io::Result<()> {
        self.leave();
        raise(Signal::SIGSTOP)?;
        self.enter()
    }

    pub fn draw(&mut self, widget: impl Widget) -> io::Result<()> {
        self.terminal.draw(|frame| {
            let area = frame.area();
            frame.render_widget(widget, area);
            if !self.has_colour {
                frame.buffer_mut().set_style(area, Style::reset());
            }
        })?;
        Ok(())
    }

    fn leave(&self) {
        // The terminal may have hung up.
        let _ = execute!(io::stdout(), EnableLineWrap, cursor::Show, LeaveAlternateScreen);
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.original_modes);
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}

/// A serial line or a bare pseudo-terminal reports a size of zero, and is taken to be 80 by 24.
fn size() -> Rect {
    match terminal::size() {
        Ok((columns @ 1.., rows @ 1..)) => Rect::new(0, 0, columns, rows),
        _ => Rect::new(0, 0, 80, 24),
    }
}

//! The terminal: its modes, its size, its keys and its signals.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::SignalFd;
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};

use super::line::Line;
use super::view::Key;

/// The alternate screen, with no cursor and no wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

nix::ioctl_read_bad!(window_size, libc::TIOCGWINSZ, libc::winsize);

/// Holds the terminal, and gives it back as it was when dropped.
pub struct Screen {
    original: Termios,
    signals: SignalFd,
    has_colour: bool,
}

impl Screen {
    /// Call before starting other threads, which must leave signals to this one.
    pub fn take() -> io::Result<Self> {
        use Signal::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
        let signals =
            SigSet::from_iter([SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH]);
        signals.thread_block()?;
        let screen = Self {
            original: tcgetattr(io::stdin())?,
            signals: SignalFd::new(&signals)?,
            has_colour: anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never,
        };
        screen.enter()?;
        Ok(screen)
    }

    fn enter(&self) -> io::Result<()> {
        let mut modes = self.original.clone();
        modes.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        modes.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        tcsetattr(io::stdin(), SetArg::TCSANOW, &modes)?;
        write(ENTER)
    }

    fn leave(&self) {
        // The terminal may have gone.
        let _ = write(LEAVE);
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.original);
    }

    /// Columns and rows.
    pub fn size(&self) -> (usize, usize) {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the kernel writes one `winsize`, which outlives the call.
        let _ = unsafe { window_size(io::stdout().as_raw_fd(), &raw mut size) };
        match (size.ws_col.into(), size.ws_row.into()) {
            (0, _) | (_, 0) => (80, 24),
            size => size,
        }
    }

    /// One write, so that no half-drawn screen is seen.
    pub fn draw(&self, lines: &[Line]) -> io::Result<()> {
        let row = |(row, line): (u32, &Line)| {
            format!("\x1b[{row}H\x1b[K{}", line.render(self.has_colour))
        };
        write(&(1..).zip(lines).map(row).collect::<String>())
    }

    /// Waits for keys, for a signal or for `news` to be readable. A signal to end counts as a key.
    pub fn wait(&self, news: BorrowedFd) -> io::Result<Vec<Key>> {
        let stdin = io::stdin();
        let mut sources = [stdin.as_fd(), self.signals.as_fd(), news]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::NONE)?;
        let [has_keys, has_signal, _] = sources.map(|source| source.any().unwrap_or(false));
        if has_signal && let Some(signal) = self.signals.read_signal()? {
            match signal.ssi_signo.cast_signed() {
                libc::SIGWINCH => {}
                libc::SIGCONT => self.enter()?,
                libc::SIGTSTP => {
                    self.leave();
                    raise(Signal::SIGSTOP)?;
                    self.enter()?;
                }
                _ => return Ok(vec![Key::Quit]),
            }
        }
        let mut bytes = [0; 256];
        Ok(match has_keys.then(|| nix::unistd::read(&stdin, &mut bytes)) {
            None => Vec::new(),
            Some(Ok(length @ 1..)) => keys(&bytes[..length]),
            Some(_) => vec![Key::Quit],
        })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}

fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// A terminal sends an escape sequence in one piece, so an escape with nothing after it is the key.
fn keys(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !bytes.is_empty() {
        let length = match bytes {
            [0x1b, b'[' | b'O', rest @ ..] => {
                rest.iter().position(|byte| *byte >= b'@').map_or(bytes.len(), |end| end + 3)
            }
            _ => 1,
        };
        let (key, rest) = bytes.split_at(length);
        keys.extend(match key {
            b"k" | [0x1b, _, b'A'] => Some(Key::Up),
            b"j" | [0x1b, _, b'B'] => Some(Key::Down),
            b"\x1b[5~" => Some(Key::PageUp),
            b"\x1b[6~" => Some(Key::PageDown),
            b"\r" | b"\n" | b"l" | [0x1b, _, b'C'] => Some(Key::Open),
            b"\x1b" | b"\x7f" | b"h" | [0x1b, _, b'D'] => Some(Key::Back),
            b"q" | b"Q" | b"\x04" => Some(Key::Quit),
            _ => None,
        });
        bytes = rest;
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_sequences_are_skipped_whole() {
        assert_eq!(
            keys(b"\x1b[B\x1b[1;5Q\x1bOA\r\x1b"),
            [Key::Down, Key::Up, Key::Open, Key::Back]
        );
        assert_eq!(keys(b"\x1b[1"), []);
    }
}

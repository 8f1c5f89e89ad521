//! Runs a command in a real pseudo-terminal, with a terminal emulator to read its screen.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::ttyname;

use crate::cmd;
use crate::command::Cmd;
use crate::process::TestProcess;
use crate::rig::Rig;

nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, Winsize);

/// The user's side of the terminal.
pub struct Terminal<'rig> {
    rig: &'rig Rig,
    master: File,
    slave: OwnedFd,
    emulator: vt100::Parser,
}

fn size(ws_col: u16, ws_row: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

impl<'rig> Terminal<'rig> {
    /// Starts a command in a terminal of 80 columns and 24 rows.
    pub fn run(rig: &'rig Rig, command: &Cmd) -> Result<(Self, TestProcess<'rig>)> {
        let pair = openpty(&size(80, 24), None)?;
        for end in [&pair.master, &pair.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        fcntl(&pair.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // The shell leads a session, so the terminal that it opens becomes its controlling one.
        let script = "exec <>\"$0\" >&0; unset NO_COLOR CLICOLOR; exec \"$@\"";
        let shell = cmd!["sh", "-c", script, ttyname(&pair.slave)?.display()];
        let process = rig.spawn(&shell.running(command).env("TERM", "xterm-256color"))?;
        let emulator = vt100::Parser::new(24, 80, 0);
        Ok((Self { rig, master: pair.master.into(), slave: pair.slave, emulator }, process))
    }

    /// Types these keys.
    pub fn press(&mut self, keys: &str) -> Result<()> {
        Ok(self.master.write_all(keys.as_bytes())?)
    }

    /// Changes the size of the window.
    pub fn resize(&mut self, columns: u16, rows: u16) -> Result<()> {
        self.screen()?;
        self.emulator.screen_mut().set_size(rows, columns);
        // SAFETY: the kernel reads one `winsize`, which outlives the call.
        unsafe { set_window_size(self.master.as_raw_fd(), &size(columns, rows)) }?;
        Ok(())
    }

    /// The screen as it is now.
    pub fn screen(&mut self) -> Result<&vt100::Screen> {
        let mut bytes = [0; 1 << 16];
        loop {
            match self.master.read(&mut bytes) {
                Ok(length @ 1..) => self.emulator.process(&bytes[..length]),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                _ => return Ok(self.emulator.screen()),
            }
        }
    }

    /// Waits until the screen has all of these, and returns its text.
    pub fn wait_for(&mut self, phrases: &[&str]) -> Result<String> {
        self.rig.eventually(|| {
            let text = self.screen()?.contents();
            ensure!(
                phrases.iter().all(|it| text.contains(it)),
                "{phrases:?} are not all in\n{text}"
            );
            Ok(text)
        })
    }

    /// Checks that the command has restored the terminal's modes, main screen and cursor.
    pub fn ensure_restored(&mut self) -> Result<()> {
        let modes = tcgetattr(&self.slave)?.local_flags;
        ensure!(modes.contains(LocalFlags::ICANON | LocalFlags::ECHO));
        self.rig.eventually(|| {
            let screen = self.screen()?;
            ensure!(!screen.alternate_screen() && !screen.hide_cursor());
            Ok(())
        })
    }
}

//! A leaf: the smallest unit that can be frozen. It is a cgroup, a process or a process group.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use lockstep_sys::process::{Pidfd, pid};
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};

use crate::cgroup::{Cgroup, CgroupVersion};

/// A leaf with its files kept open, so that freezing or thawing it takes one system call and does
/// not wait for its processes.
#[derive(Debug)]
pub(crate) struct Leaf {
    method: FreezeMethod,
    /// The file that shows whether the processes have stopped.
    state: File,
}

#[derive(Debug)]
enum FreezeMethod {
    Cgroup(CgroupVersion, File),
    Process(Pidfd),
    Group(u32),
}

impl Leaf {
    pub(crate) fn cgroup(version: CgroupVersion, cgroup: &Cgroup) -> io::Result<Self> {
        let method = FreezeMethod::Cgroup(version, cgroup.open(version.control())?);
        Ok(Self { method, state: File::open(cgroup.dir().join(version.confirmation().0))? })
    }

    pub(crate) fn process(pid: u32) -> io::Result<Self> {
        let process = Pidfd::open(pid)?;
        process.signal(None)?;
        Ok(Self { method: FreezeMethod::Process(process), state: status(pid)? })
    }

    /// The leaf for a process group. Drop it before reaping `leader`, since the group's id can be
    /// reused after that.
    pub(crate) fn group(leader: u32) -> io::Result<Self> {
        Ok(Self { method: FreezeMethod::Group(leader), state: status(leader)? })
    }

    pub(crate) fn uses_signals(&self) -> bool {
        !matches!(self.method, FreezeMethod::Cgroup(..))
    }

    /// Freezes or thaws the leaf. It is not an error if its processes are gone.
    pub(crate) fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        let signal = if frozen { Signal::SIGSTOP } else { Signal::SIGCONT };
        let result = match &self.method {
            FreezeMethod::Cgroup(version, control) => {
                control.write_at(version.word(frozen), 0).map(drop)
            }
            FreezeMethod::Process(process) => process.signal(Some(signal)),
            FreezeMethod::Group(leader) => killpg(pid(*leader), signal).map_err(io::Error::from),
        };
        result.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
    }

    /// Whether the processes have stopped, or are gone.
    pub(crate) fn has_stopped(&self) -> bool {
        let mut buffer = [0; 256];
        let text = match self.state.read_at(&mut buffer, 0) {
            Ok(length) => String::from_utf8_lossy(&buffer[..length]),
            Err(error) => return is_gone(&error),
        };
        text.lines().any(|line| match &self.method {
            FreezeMethod::Cgroup(version, _) => line == version.confirmation().1,
            FreezeMethod::Process(_) | FreezeMethod::Group(_) => line
                .strip_prefix("State:\t")
                .is_some_and(|state| state.starts_with(['T', 't', 'Z'])),
        })
    }
}

/// Opens `/proc/PID/status`. Unlike `stat`, reading it does not block during an `exec`.
fn status(pid: u32) -> io::Result<File> {
    File::open(format!("/proc/{pid}/status"))
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::ESRCH | Errno::ENODEV))
}

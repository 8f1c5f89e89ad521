//! A process of its own that thaws everything if the agent dies or falls silent.
//!
//! The agent tells it of each thing before freezing it, and sends a pulse from the thread that
//! does the thawing. The guardian never answers, and never freezes. One that dies is replaced.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use lockstep_sys::process::{Pidfd, close_from, pid};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::time::TimeVal;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, Version, children, remove_tree, thaw_children};

/// A program that starts an agent with a freezer must call [`guard`] when given this argument.
pub const GUARDIAN_ARGUMENT: &str = "guardian";

/// After this long without a pulse, the guardian thaws.
pub(crate) const SILENCE: Duration = Duration::from_secs(2);

/// How often it looks at the time and, after the agent's end, at the cgroups.
const PATROL: Duration = Duration::from_millis(250);

/// A guardian is started no more often than this.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// The longest note. A user can choose the path of an adopted rank's cgroup.
const MAX_NOTE_BYTES: usize = 8192;

/// Something that may be frozen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ward {
    /// Every leaf of every job in this cgroup, now or later.
    Tree(Version, PathBuf),
    /// Every leaf of a job whose keeper removes its cgroups.
    Kept(Version, Cgroup),
    /// The leaf of an adopted rank, which goes back to the cgroup above.
    Borrowed(Version, Cgroup),
    Process(u32),
    Group(u32),
}

#[derive(Debug, Serialize, Deserialize)]
enum Note {
    Watch(Ward),
    Forget(Ward),
}

const PULSE: &[u8] = b".";

/// What leads to whichever guardian is alive.
struct Line {
    /// A successor's socket takes over this descriptor, so a pulse needs no lock.
    socket: OwnedFd,
    /// What a successor must be told. `None` once none is wanted.
    wards: Mutex<Option<Vec<Ward>>>,
    /// Set by each succession, until the engine has heard of it.
    has_news: AtomicBool,
}

impl Line {
    fn wards(&self) -> MutexGuard<'_, Option<Vec<Ward>>> {
        self.wards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces each guardian that dies. It returns when the last has been dismissed and has gone.
    fn mind(&self, mut guardian: Child) {
        let mut not_before = Instant::now();
        loop {
            let _ = guardian.wait();
            if self.wards().is_none() {
                return;
            }
            thread::sleep(not_before.saturating_duration_since(Instant::now()));
            not_before = Instant::now() + RESTART_PAUSE;
            let Some(successor) = self.wards().as_deref().map(|wards| self.replace(wards)) else {
                return;
            };
            // After a failure, pulses go on failing and the next round tries again.
            if let Ok(successor) = successor {
                guardian = successor;
                self.has_news.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Pulses reach the successor only once it has been told of every ward.
    fn replace(&self, wards: &[Ward]) -> io::Result<Child> {
        let (socket, mut successor) = start()?;
        let take_over = || {
            wards.iter().try_for_each(|ward| send(&socket, &Note::Watch(ward.clone())))?;
            // SAFETY: both descriptors are ours, and the second stays open throughout.
            let moved =
                unsafe { libc::dup3(socket.as_raw_fd(), self.socket.as_raw_fd(), libc::O_CLOEXEC) };
            io::Result::Ok(Errno::result(moved)?)
        };
        if let Err(error) = take_over() {
            // It would take the end of its socket for ours, and remove our cgroups.
            let _ = successor.kill().and_then(|()| successor.wait());
            return Err(error);
        }
        Ok(successor)
    }
}

fn start() -> io::Result<(OwnedFd, Child)> {
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    socket::setsockopt(&ours, sockopt::SendTimeout, &TimeVal::new(1, 0))?;
    // This path works even if our file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("lockstep").arg(GUARDIAN_ARGUMENT).current_dir("/");
    command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes only system calls.
    unsafe {
        command.pre_exec(|| {
            SigSet::all().thread_set_mask()?;
            nix::unistd::setsid()?;
            Ok(())
        });
    }
    Ok((ours, command.spawn()?))
}

/// It succeeds if the guardian has died: a successor is told, and till then pulses fail.
fn send(socket: &OwnedFd, note: &Note) -> io::Result<()> {
    let bytes = serde_json::to_vec(note)?;
    if bytes.len() > MAX_NOTE_BYTES {
        return Err(io::Error::other("the path of its cgroup is too long"));
    }
    loop {
        match socket::send(socket.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL) {
            Ok(_) | Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(()),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(io::Error::other(format!("no guardian: {}", errno.desc()))),
        }
    }
}

/// The agent's side. Dropping it dismisses the guardian.
pub(crate) struct Guardian {
    line: Arc<Line>,
    minder: JoinHandle<()>,
}

impl Guardian {
    pub(crate) fn spawn() -> io::Result<Self> {
        let (socket, first) = start()?;
        let (wards, has_news) = (Mutex::new(Some(Vec::new())), AtomicBool::new(false));
        let line = Arc::new(Line { socket, wards, has_news });
        let own = Arc::clone(&line);
        let minder = thread::Builder::new().name("guardian-minder".into());
        Ok(Self { line, minder: minder.spawn(move || own.mind(first))? })
    }

    pub(crate) fn watch(&self, ward: Ward) -> io::Result<()> {
        let mut wards = self.line.wards();
        send(&self.line.socket, &Note::Watch(ward.clone()))?;
        wards.get_or_insert_default().push(ward);
        Ok(())
    }

    pub(crate) fn forget(&self, ward: Ward) -> io::Result<()> {
        let mut wards = self.line.wards();
        wards.get_or_insert_default().retain(|other| *other != ward);
        send(&self.line.socket, &Note::Forget(ward))
    }

    pub(crate) fn pulse(&self) -> Pulse {
        Pulse(Arc::clone(&self.line))
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        *self.line.wards() = None;
        let _ = socket::shutdown(self.line.socket.as_raw_fd(), socket::Shutdown::Both);
        // It goes at once, unless it has to wait for a cgroup to empty.
        let start = Instant::now();
        while !self.minder.is_finished() && start.elapsed() < SILENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Tells the guardian that the agent is alive.
pub(crate) struct Pulse(Arc<Line>);

impl Pulse {
    /// Never blocks. `false` if no guardian is alive, or it has long stopped reading.
    pub(crate) fn beat(&self) -> bool {
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        socket::send(self.0.socket.as_raw_fd(), PULSE, flags).is_ok()
    }

    /// Whether the guardian has been replaced since the last call.
    pub(crate) fn has_new_guardian(&self) -> bool {
        self.0.has_news.swap(false, Ordering::Relaxed)
    }
}

/// The guardian's `main`. Call it before opening any file. It returns when the agent is gone and
/// nothing of it is left.
pub fn guard() -> io::Result<()> {
    let agent = io::stdin();
    if socket::getsockopt(&agent, sockopt::SockType) != Ok(SockType::SeqPacket) {
        let reason = "the guardian is started by Lockstep itself";
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    // SAFETY: nothing has been opened yet. What we inherited could keep a job's pipes open.
    unsafe { close_from(3) };
    // Ending every process named `lockstep` must not end this one.
    let _ = nix::sys::prctl::set_name(c"freeze-guardian");

    let mut wards: Vec<(Ward, Option<Pidfd>)> = Vec::new();
    let mut heard = Instant::now();
    let mut buffer = [0; MAX_NOTE_BYTES];
    loop {
        let mut readable = [PollFd::new(agent.as_fd(), PollFlags::POLLIN)];
        if ppoll(&mut readable, Some(PATROL.into()), None) == Ok(0) {
            // Again and again: an agent that ran for an instant may have frozen something.
            if heard.elapsed() >= SILENCE {
                wards.iter().for_each(thaw);
            }
            continue;
        }
        match socket::recv(agent.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EINTR | Errno::EAGAIN) => {}
            Ok(0) | Err(_) => break,
            Ok(length) if &buffer[..length] == PULSE => heard = Instant::now(),
            Ok(length) => match serde_json::from_slice(&buffer[..length]) {
                Ok(Note::Watch(ward @ Ward::Process(pid))) => {
                    wards.push((ward, Pidfd::open(pid).ok()))
                }
                Ok(Note::Watch(ward)) => wards.push((ward, None)),
                Ok(Note::Forget(ward)) => wards.retain(|(other, _)| *other != ward),
                // Leaving makes the agent stop freezing.
                Err(_) => break,
            },
        }
    }

    let _ = socket::shutdown(agent.as_raw_fd(), socket::Shutdown::Both);
    wards.iter().for_each(thaw);
    for (ward, _) in &wards {
        if let Ward::Borrowed(_, leaf) = ward {
            let _ = leaf.dissolve_into(&leaf.parent());
        }
    }
    for (ward, _) in &wards {
        while matches!(ward, Ward::Tree(_, root) if remove_tree(root).is_err()) {
            thread::sleep(PATROL);
        }
    }
    Ok(())
}

/// Errors are ignored: they mean that the ward is gone, and there is nobody to tell.
fn thaw((ward, handle): &(Ward, Option<Pidfd>)) {
    match (ward, handle) {
        (Ward::Tree(version, root), _) => {
            children(root).iter().for_each(|job| thaw_children(*version, job))
        }
        (Ward::Kept(version, job), _) => thaw_children(*version, job.dir()),
        (Ward::Borrowed(version, leaf), _) => {
            _ = std::fs::write(leaf.dir().join(version.control()), version.word(false))
        }
        (Ward::Process(_), Some(process)) => _ = process.signal(Some(Signal::SIGCONT)),
        (Ward::Process(id), None) => _ = nix::sys::signal::kill(pid(*id), Signal::SIGCONT),
        (Ward::Group(leader), _) => _ = killpg(pid(*leader), Signal::SIGCONT),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_note_that_the_guardian_could_not_read_is_not_sent() {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let ours = OwnedFd::from(ours);
        let note = |length| Note::Watch(Ward::Tree(Version::V2, "a".repeat(length).into()));
        assert!(send(&ours, &note(MAX_NOTE_BYTES)).is_err());
        send(&ours, &note(10)).unwrap();
        assert!(theirs.recv(&mut [0; MAX_NOTE_BYTES]).unwrap() < 100);
    }
}

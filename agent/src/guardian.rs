//! The guardian: a separate process that thaws everything if the agent dies or hangs.
//!
//! The agent tells the guardian of each cgroup or process before freezing it, and the time slicer's
//! thread sends it heartbeats. The guardian never replies and never freezes. If it dies, the agent
//! starts another.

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

/// After this long without a heartbeat, the guardian thaws everything.
pub(crate) const SILENCE: Duration = Duration::from_secs(2);

/// How often the guardian checks for a missed heartbeat and, after the agent has exited, retries
/// removing the cgroups.
const PATROL: Duration = Duration::from_millis(250);

/// The least time between two restarts of the guardian.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// The size limit of a message. It matters because a user can choose the path of an adopted rank's
/// cgroup.
const MAX_NOTE_BYTES: usize = 8192;

/// Something that may be frozen, and that the guardian must then thaw.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ward {
    /// Every leaf of every job in this cgroup, including leaves created later.
    Tree(Version, PathBuf),
    /// Every leaf of a managed job. The job's keeper removes these cgroups.
    Kept(Version, Cgroup),
    /// The leaf of an adopted rank. The guardian also moves the rank back to the parent cgroup.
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

/// The connection to the current guardian, which outlasts restarts.
struct Line {
    /// A new guardian's socket is duplicated onto this descriptor, so a heartbeat needs no lock.
    socket: OwnedFd,
    /// The targets to tell a new guardian of. `None` after shutdown, when no guardian is wanted.
    wards: Mutex<Option<Vec<Ward>>>,
    /// Set when the guardian is restarted, and cleared when the time slicer has seen that.
    has_news: AtomicBool,
}

impl Line {
    fn wards(&self) -> MutexGuard<'_, Option<Vec<Ward>>> {
        self.wards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Restarts the guardian whenever it dies. Returns after shutdown, once the last guardian has
    /// exited.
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
            // If the restart failed, heartbeats keep failing and the next iteration tries again.
            if let Ok(successor) = successor {
                guardian = successor;
                self.has_news.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Starts a new guardian. Heartbeats reach it only after it has been told of every target.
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
            // Kill it, or it would take its socket's closing for the agent's death and remove the
            // cgroups.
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
    // This path works even if the executable has been replaced on disk.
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

/// Sends a message. A dead guardian is not an error: its successor is told of every target, and
/// until then heartbeats fail, so nothing is frozen.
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

/// The agent's handle to the guardian. Dropping it makes the guardian clean up and exit.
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
        // The guardian exits at once, unless it has to wait for a cgroup to empty.
        let start = Instant::now();
        while !self.minder.is_finished() && start.elapsed() < SILENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Tells the guardian that the agent is alive.
pub(crate) struct Pulse(Arc<Line>);

impl Pulse {
    /// Sends a heartbeat without blocking. Returns `false` if no guardian is alive, or if it
    /// stopped reading so long ago that the socket is full.
    pub(crate) fn beat(&self) -> bool {
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        socket::send(self.0.socket.as_raw_fd(), PULSE, flags).is_ok()
    }

    /// Whether the guardian has been replaced since the last call.
    pub(crate) fn has_new_guardian(&self) -> bool {
        self.0.has_news.swap(false, Ordering::Relaxed)
    }
}

/// The guardian's `main`. Call it before opening any file. It returns when the agent is gone,
/// everything is thawed and the agent's cgroups are removed.
pub fn guard() -> io::Result<()> {
    let agent = io::stdin();
    if socket::getsockopt(&agent, sockopt::SockType) != Ok(SockType::SeqPacket) {
        let reason = "the guardian is started by Lockstep itself";
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    // SAFETY: nothing has been opened yet, so no value owns these descriptors. They are closed
    // because inherited ones could keep a job's pipes open.
    unsafe { close_from(3) };
    // Take another name, so that killing every process named `lockstep` spares the guardian.
    let _ = nix::sys::prctl::set_name(c"freeze-guardian");

    let mut wards: Vec<(Ward, Option<Pidfd>)> = Vec::new();
    let mut heard = Instant::now();
    let mut buffer = [0; MAX_NOTE_BYTES];
    loop {
        let mut readable = [PollFd::new(agent.as_fd(), PollFlags::POLLIN)];
        if ppoll(&mut readable, Some(PATROL.into()), None) == Ok(0) {
            // Thaw on every poll: a stalled agent may have run for an instant and frozen something.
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
                // Exit on an unreadable message. Heartbeats then fail, so the agent stops freezing.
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

/// Thaws a target. Errors are ignored: they mean that the target is gone, and there is nobody to
/// report them to.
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

//! Other processes: pidfds, environments, process trees, reaping and killing.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use lockstep_model::Exit;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::wait::waitpid;
use nix::time::ClockId;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid, pause};
use procfs::FromRead;
use procfs::process::{Process, Stat, StatFlags};

use crate::os;

const MAX_ANCESTORS: usize = 128;
/// More than `exec` accepts. A process can later point its environment at any of its memory.
const MAX_ENVIRONMENT_BYTES: u64 = 8 << 20;
/// How long [`Variables::after_exec`] waits for an `exec` to finish.
const EXEC_TIMEOUT_MS: u32 = 1000;

/// A process id as `nix` takes it.
pub fn pid(id: u32) -> Pid {
    Pid::from_raw(id.cast_signed())
}

/// `/proc/PID/stat`. `None` if the process has gone.
pub fn stat_of(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok()
}

/// A pidfd: a handle that keeps naming one process, even if its id is reused. It becomes
/// readable when the process exits.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// Opens the process that has this id now.
    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: the call takes two integers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Opens the process that `stat` was read from. Fails if another process now has its id.
    pub fn of(stat: &Stat) -> io::Result<Self> {
        let handle = Self::open(stat.pid.cast_unsigned())?;
        let is_same = stat_of(stat.pid).is_some_and(|now| now.starttime == stat.starttime);
        is_same.then_some(handle).ok_or_else(|| Errno::ESRCH.into())
    }

    /// Sends a signal. `None` sends nothing, and only checks that we are permitted to.
    pub fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        let (fd, number) = (self.0.as_raw_fd(), signal.map_or(0, |signal| signal as i32));
        let info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call allows a null `info`.
        Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, number, info, 0) })?;
        Ok(())
    }

    /// Whether the process has exited, reaped or not. Does not block.
    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Pidfd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A process's environment as of its last `exec`.
#[derive(Default)]
pub struct Variables(Vec<u8>);

impl Variables {
    /// Reads the environment. It is empty if the process cannot be read.
    pub fn of(pid: u32) -> Self {
        Self::read(pid).unwrap_or_default()
    }

    /// Like [`of`](Self::of), but waits for an `exec` in progress. The kernel maps the new program
    /// before it sets up the environment, which reads as empty in between.
    pub fn after_exec(pid: u32) -> Self {
        // `exec` sets the address of the code after the environment. A kernel thread has no memory.
        let is_in_exec =
            || stat_of(pid.cast_signed()).is_some_and(|stat| stat.vsize > 0 && stat.startcode == 0);
        match Self::read(pid) {
            Ok(variables) if variables.0.is_empty() => {
                for _ in (0..EXEC_TIMEOUT_MS).take_while(|_| is_in_exec()) {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Self::of(pid)
            }
            read => read.unwrap_or_default(),
        }
    }

    fn read(pid: u32) -> io::Result<Self> {
        let (file, mut bytes) = (File::open(format!("/proc/{pid}/environ"))?, Vec::new());
        file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut bytes)?;
        Ok(Self(bytes))
    }

    /// The entries as the kernel keeps them: `NAME=VALUE`, each ended by a zero byte.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Every name with its value.
    pub fn all(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.0.split(|&byte| byte == 0).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        })
    }

    /// The value of one variable. Bytes that are not UTF-8 are replaced.
    pub fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.map(|value| String::from_utf8_lossy(value).into_owned())
    }
}

/// Reaps every child that has exited, without blocking. Returns whether no child is left.
pub fn reap(mut ended: impl FnMut(u32, Exit)) -> bool {
    loop {
        match wait_for_any(libc::WNOHANG) {
            Ok(Some((child, exit))) => ended(child, exit),
            Ok(None) => return false,
            Err(errno) => return errno == Errno::ECHILD,
        }
    }
}

/// Waits for the next child to exit, and reaps it. `None` if there is no child.
pub fn reap_next() -> Option<(u32, Exit)> {
    std::iter::repeat_with(|| wait_for_any(0)).find(|it| *it != Err(Errno::EINTR))?.ok()?
}

/// `waitpid` for any child. The wrapper in `nix` fails if a real-time signal killed the child.
fn wait_for_any(flags: libc::c_int) -> nix::Result<Option<(u32, Exit)>> {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    let child = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags | libc::__WALL) })?;
    let exit = match libc::WIFEXITED(status) {
        true => Exit::Code(libc::WEXITSTATUS(status) as u8),
        false => Exit::Signal(libc::WTERMSIG(status) as u8),
    };
    Ok((child != 0).then_some((child.cast_unsigned(), exit)))
}

/// Sends `SIGKILL` to each process below `root`.
pub fn kill_descendants(root: u32) {
    for stat in family(root).iter().skip(1) {
        // A failure means that the process has just exited.
        let _ = match Pidfd::of(stat) {
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                // Linux before 5.3 has no pidfds. The id was read an instant ago, so its reuse is
                // very unlikely.
                kill(Pid::from_raw(stat.pid), Signal::SIGKILL).map_err(Into::into)
            }
            process => process.and_then(|it| it.signal(Some(Signal::SIGKILL))),
        };
    }
}

/// Whether a process has exited, or has begun to.
pub fn is_ending(pid: u32) -> bool {
    stat_of(pid.cast_signed()).is_none_or(|stat| stat.flags & StatFlags::PF_EXITING.bits() != 0)
}

/// The CPU time of all a process's threads.
pub fn cpu_time(process: u32) -> Option<Duration> {
    ClockId::pid_cpu_clock_id(pid(process)).and_then(ClockId::now).ok().map(Duration::from)
}

/// The CPU time of a [`family`], including the children that its members have reaped.
pub fn family_cpu_time(family: &[Stat]) -> Duration {
    let ticks: i64 = family.iter().map(|stat| stat.cutime + stat.cstime).sum();
    let reaped = Duration::try_from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64);
    let alive = family.iter().filter_map(|stat| cpu_time(stat.pid.cast_unsigned()));
    alive.chain(reaped.ok()).sum()
}

/// Whether a process has a handler for a signal.
pub fn catches(process: u32, signal: Signal) -> bool {
    os::status(process).is_some_and(|status| status.sigcgt & (1 << (signal as u32 - 1)) != 0)
}

/// A process id with the process's start time, which tells it from later processes with that id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UniquePid {
    /// The process id.
    pub pid: u32,
    /// When the process started, in clock ticks after boot.
    pub started: u64,
}

/// A process, its parent, and so on up to process 1. The list ends early if one of them exits.
pub fn ancestry(pid: u32) -> Vec<UniquePid> {
    std::iter::successors(stat_of(pid.cast_signed()), |child| stat_of(child.ppid))
        .take(MAX_ANCESTORS)
        .map(|stat| UniquePid { pid: stat.pid.cast_unsigned(), started: stat.starttime })
        .collect()
}

/// A process and its descendants, parents first.
pub fn family(root: u32) -> Vec<Stat> {
    let root = root.cast_signed();
    // Without `CONFIG_PROC_CHILDREN`, the only way is to read every process.
    let everyone: Option<Vec<Stat>> =
        (!std::path::Path::new("/proc/thread-self/children").exists()).then(|| {
            let processes = procfs::process::all_processes().into_iter().flatten().flatten();
            processes.filter_map(|process| process.stat().ok()).collect()
        });
    let children = |parent: i32| -> Vec<Stat> {
        if let Some(everyone) = &everyone {
            return everyone.iter().filter(|stat| stat.ppid == parent).cloned().collect();
        }
        let tasks = Process::new(parent).and_then(|process| process.tasks());
        let pids = tasks.into_iter().flatten().flatten().flat_map(|task| task.children()).flatten();
        // Check each parent, since an id may have been reused meanwhile. The root counts as a
        // parent too: as a subreaper it adopts orphans.
        let stats = pids.filter_map(|pid| stat_of(pid.cast_signed()));
        stats.filter(|stat| [parent, root].contains(&stat.ppid)).collect()
    };
    let mut family: Vec<Stat> = stat_of(root).into_iter().collect();
    let mut next = 0;
    while let Some(parent) = family.get(next) {
        family.extend(children(parent.pid));
        next += 1;
    }
    family
}

/// Whether a debugger or another tracer is attached to the process's main thread.
pub fn is_traced(pid: u32) -> bool {
    os::labelled_numbers(pid, "status", ["TracerPid:"]).is_some_and(|[tracer]| tracer != 0)
}

/// Like [`is_traced`], for any of the process's threads.
pub fn has_traced_thread(pid: u32) -> bool {
    let threads = procfs::process::Process::new(pid.cast_signed()).and_then(|it| it.tasks());
    threads.into_iter().flatten().flatten().any(|it| it.status().is_ok_and(|it| it.tracerpid != 0))
}

/// Whether we are in the initial PID namespace, where we see every process by the id that BPF
/// programs know it by.
pub fn sees_all_pids() -> bool {
    use std::os::unix::fs::MetadataExt;
    const PROC_PID_INIT_INO: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == PROC_PID_INIT_INO)
}

/// Closes every descriptor from `first` up.
///
/// # Safety
/// Nothing in this process may use those descriptors again.
pub unsafe fn close_from(first: RawFd) {
    // SAFETY: these calls take integers, and the caller has given the descriptors up.
    unsafe {
        if libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) != 0 {
            // Linux before 5.9 has no `close_range`. Inherited descriptors have low numbers.
            (first..1024).for_each(|fd| _ = libc::close(fd));
        }
    }
}

/// An idle child in our process group, by which to tell whether a signal was sent to the whole
/// group. It holds no file and blocks every signal, so signals stay pending on it. It ends when it
/// is dropped or when the thread that started it ends.
#[derive(Debug)]
pub struct Sleeper(Pid);

impl Sleeper {
    /// Forks the child.
    pub fn spawn() -> io::Result<Self> {
        let parent = getpid();
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe { fork() }.map(|side| match side {
            ForkResult::Parent { child } => Self(child),
            ForkResult::Child => {
                let _ = prctl::set_pdeathsig(Signal::SIGKILL);
                let _ = prctl::set_name(c"lockstep-idle");
                // SAFETY: the child runs nothing that uses a descriptor.
                unsafe { close_from(0) };
                while getppid() == parent {
                    pause();
                }
                // SAFETY: `_exit` ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }
        });
        mask.thread_set_mask()?;
        Ok(child?)
    }

    /// The child's process id.
    pub fn pid(&self) -> u32 {
        self.0.as_raw().cast_unsigned()
    }

    /// Whether the child has ever been sent `signal`.
    pub fn has_received(&self, signal: Signal) -> bool {
        os::status(self.pid()).is_some_and(|status| status.shdpnd & (1 << (signal as u32 - 1)) != 0)
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
        while waitpid(self.0, None) == Err(Errno::EINTR) {}
    }
}

/// A process's resident memory, less what files and shared memory back.
pub fn private_bytes(pid: u32) -> Option<u64> {
    let pages = procfs::process::StatM::from_file(format!("/proc/{pid}/statm")).ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleeper_remembers_signals_and_ends_on_drop() {
        let sleeper = Sleeper::spawn().unwrap();
        let handle = Pidfd::open(sleeper.pid()).unwrap();
        handle.signal(Some(Signal::SIGTERM)).unwrap();
        assert!(sleeper.has_received(Signal::SIGTERM));
        assert!(!sleeper.has_received(Signal::SIGINT));
        assert!(!handle.has_exited());
        drop(sleeper);
        assert!(handle.has_exited());
    }

    #[test]
    fn a_later_process_with_the_same_id_is_not_opened() {
        let sleeper = Sleeper::spawn().unwrap();
        let mut stat = stat_of(sleeper.pid().cast_signed()).unwrap();
        assert!(Pidfd::of(&stat).is_ok());
        stat.starttime -= 1;
        assert_eq!(Pidfd::of(&stat).unwrap_err().raw_os_error(), Some(libc::ESRCH));
    }

    #[test]
    fn a_family_starts_with_its_root_and_has_its_children() {
        let sleeper = Sleeper::spawn().unwrap();
        let pids: Vec<u32> =
            family(std::process::id()).iter().map(|stat| stat.pid.cast_unsigned()).collect();
        assert_eq!(pids[0], std::process::id());
        assert!(pids.contains(&sleeper.pid()));
    }
}

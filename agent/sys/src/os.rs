//! What both the observer and the agent ask of the kernel.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use procfs::FromBufRead;
use procfs::process::{MountInfo, Status};

/// A handle on a process, which never comes to mean another. It is readable once that has exited.
pub fn open_pidfd(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes two integers.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Names in `/proc` are a user's to choose, and `procfs` refuses a file that is not all UTF-8.
fn read_text(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// A process's status, whatever bytes its name has. `None` if it has gone.
pub fn status(pid: u32) -> Option<Status> {
    Status::from_buf_read(read_text(&format!("/proc/{pid}/status"))?.as_bytes()).ok()
}

/// Where cgroups of either version are mounted, whatever bytes other mounts' names have.
pub fn cgroup_mounts() -> Vec<MountInfo> {
    let text = read_text("/proc/self/mountinfo").unwrap_or_default();
    let lines = text.lines().filter(|line| line.contains(" - cgroup"));
    lines.filter_map(|line| MountInfo::from_line(line).ok()).collect()
}

/// Lets this process open as many files as its hard limit allows: each peer or rank takes some.
pub fn raise_file_limit() {
    // With the old limit, it fails only if it ever needs more.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}

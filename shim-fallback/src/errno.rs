//! Keeps the library's own system calls from changing the program's `errno`.

/// Runs `work` and restores `errno`, since the program must find the value that MPI left there.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = nix::errno::Errno::last_raw();
    let result = work();
    nix::errno::Errno::set_raw(errno);
    result
}

//! Keeps the library's own system calls from changing the program's `errno`.

/// Runs work that may set `errno`, which the program must find as MPI left it.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = nix::errno::Errno::last_raw();
    let result = work();
    nix::errno::Errno::set_raw(errno);
    result
}

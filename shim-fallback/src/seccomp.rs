//! Finds out whether a seccomp filter would kill the rank for our system calls.
//!
//! A process cannot read its filter, and refusing every filtered process would rule out containers,
//! where this library is needed most. So a short-lived child makes the system calls first.

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

/// Whether the calling thread can run `dry_run` without being killed. `dry_run` must be
/// async-signal-safe.
pub fn survives(dry_run: fn()) -> bool {
    let status = std::fs::read_to_string("/proc/thread-self/status");
    status.is_ok_and(|status| !is_filtered(&status)) || child_survives(dry_run)
}

fn is_filtered(status: &str) -> bool {
    status.lines().filter_map(|line| line.strip_prefix("Seccomp:")).any(|mode| mode.trim() != "0")
}

fn child_survives(dry_run: fn()) -> bool {
    // Block all signals, so that the program's handlers cannot run in the child. A SIGSYS from
    // seccomp kills the child even when blocked.
    let Ok(mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) else { return false };
    // SAFETY: with no flags this is a `fork` that runs no handlers, sends no SIGCHLD and is hidden
    // from the program's `wait`. The child makes only async-signal-safe calls.
    let child = unsafe {
        let child = libc::syscall(libc::SYS_clone, 0_usize, 0_usize, 0_usize, 0_usize, 0_usize);
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0_usize);
            dry_run();
            libc::_exit(0);
        }
        child as libc::pid_t
    };
    let _ = mask.thread_set_mask();
    child > 0 && exits_cleanly(child)
}

fn exits_cleanly(child: libc::pid_t) -> bool {
    let mut status = 0;
    loop {
        // SAFETY: `status` is writable.
        match Errno::result(unsafe { libc::waitpid(child, &raw mut status, libc::__WALL) }) {
            Err(Errno::EINTR) => {}
            waited => return waited.is_ok() && status == 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mode_line_says_that_there_is_a_filter() {
        assert!(is_filtered("Name:\tx\nSeccomp:\t2\nSeccomp_filters:\t1\n"));
        assert!(!is_filtered("Name:\tSeccomp: 2\nSeccomp:\t0\nSeccomp_filters:\t0\n"));
    }

    #[test]
    fn a_dry_run_that_is_killed_fails_and_spares_the_caller() {
        assert!(child_survives(|| {}));
        assert!(!child_survives(|| {
            let _ = nix::sys::signal::kill(nix::unistd::getpid(), nix::sys::signal::SIGKILL);
        }));
    }
}

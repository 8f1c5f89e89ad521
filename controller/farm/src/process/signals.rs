//! Handles SIGINT, SIGTERM and SIGHUP. They are caught rather than blocked, because children would
//! inherit a blocked mask.

use std::sync::atomic::{AtomicI32, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static LATEST: AtomicI32 = AtomicI32::new(0);
static WORKER: AtomicI32 = AtomicI32::new(0);

extern "C" fn record_signal(signal: libc::c_int) {
    LATEST.store(signal, Ordering::Relaxed);
}

extern "C" fn forward_to_worker(signal: libc::c_int) {
    let errno = nix::errno::Errno::last_raw();
    let worker = WORKER.load(Ordering::Relaxed);
    // If the worker is no longer our parent, it has died and its pid may have been reused.
    if nix::unistd::getppid().as_raw() == worker {
        // SAFETY: `kill` takes only integers, and is async-signal-safe.
        unsafe { libc::kill(worker, signal) };
    }
    nix::errno::Errno::set_raw(errno);
}

/// Records these signals for [`received`] and [`take`], instead of letting them end this process.
pub fn catch() -> nix::Result<()> {
    handle_with(record_signal)
}

/// Forwards these signals to the worker that started this process, so that it stops its tasks in an
/// orderly way.
pub fn pass_to_parent() -> nix::Result<()> {
    WORKER.store(nix::unistd::getppid().as_raw(), Ordering::Relaxed);
    handle_with(forward_to_worker)
}

fn handle_with(handler: extern "C" fn(libc::c_int)) -> nix::Result<()> {
    let action = SigAction::new(SigHandler::Handler(handler), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: both handlers use only atomics and async-signal-safe calls.
        let before = unsafe { sigaction(signal, &action) }?;
        // Under `nohup`, SIGHUP must stay ignored.
        if signal == Signal::SIGHUP && matches!(before.handler(), SigHandler::SigIgn) {
            // SAFETY: the restored action is `SIG_IGN`, which runs no handler.
            unsafe { sigaction(signal, &before) }?;
        }
    }
    Ok(())
}

/// The latest signal that was caught, if any.
pub fn received() -> Option<Signal> {
    Signal::try_from(LATEST.load(Ordering::Relaxed)).ok()
}

/// The latest signal that was caught since the last call, if any.
pub fn take() -> Option<Signal> {
    Signal::try_from(LATEST.swap(0, Ordering::Relaxed)).ok()
}

pub fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

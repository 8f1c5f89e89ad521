//! When a test stops waiting: at its time limit, or when the run is interrupted.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};

/// The time limit of one test.
const TEST_TIMEOUT: Duration = Duration::from_secs(360);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn scaled(time: Duration) -> Duration {
    if std::env::var_os("LOCKSTEP_TEST_SLOW").is_some() { time * 5 } else { time }
}

/// The timeout of a single wait. It is generous, since only a failing test reaches it.
fn wait_timeout() -> Duration {
    let chosen = std::env::var("LOCKSTEP_TEST_TIMEOUT").ok().and_then(|text| text.parse().ok());
    chosen.map_or(scaled(Duration::from_secs(60)), Duration::from_secs)
}

/// The time at which the running test's waits give up.
pub(crate) struct Deadline(Mutex<Instant>);

impl Deadline {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Instant::now() + scaled(TEST_TIMEOUT)))
    }

    pub(crate) fn renew(&self) {
        *self.instant() = Instant::now() + scaled(TEST_TIMEOUT);
    }

    /// Retries `attempt` until it succeeds. Returns its last error if time runs out.
    pub(crate) fn eventually<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        let deadline = self.instant().min(began + wait_timeout());
        loop {
            match attempt() {
                Err(_) if Instant::now() < deadline && !interrupted() => {
                    sleep((began.elapsed() / 20).max(Duration::from_millis(5)));
                }
                result => return result.with_context(|| format!("after {:.0?}", began.elapsed())),
            }
        }
    }

    fn instant(&self) -> MutexGuard<'_, Instant> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes `SIGINT` and `SIGTERM` set the flag that [`interrupted`] reads.
pub(crate) fn catch_interrupts() {
    for fatal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(fatal, SigHandler::Handler(interrupt)) }.expect("it can be caught");
    }
}

extern "C" fn interrupt(_: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

/// Whether the test run was interrupted. The running test then gives up, so that its processes are
/// ended before the run exits.
pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

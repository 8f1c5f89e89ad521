//! Turns the PMPI library's wake-ups into a descriptor that can be polled.
//!
//! The library has no descriptor of ours to write to, so it wakes a futex on the rank's call count.
//! A thread here waits on that futex and signals an eventfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lockstep_abi::Word;
use lockstep_sys::priority;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::counters::{CallCounters, Wakeup};

/// Relays wake-ups until it is dropped.
pub(super) struct FutexRelay(Arc<RelayState>);

struct RelayState {
    counters: Arc<dyn CallCounters>,
    event: EventFd,
    is_done: AtomicBool,
}

impl FutexRelay {
    pub fn start(counters: Arc<dyn CallCounters>) -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let state = Arc::new(RelayState { counters, event, is_done: AtomicBool::new(false) });
        let relay = Self(Arc::clone(&state));
        std::thread::Builder::new().name("wakeup-relay".into()).spawn(move || {
            priority::raise();
            let calls = &state.counters.block().calls;
            let mut seen = calls.get();
            while !state.is_done.load(Ordering::Relaxed) {
                futex(calls, libc::FUTEX_WAIT, seen as u32);
                seen = calls.get();
                // The write fails only if the eventfd is already readable.
                let _ = state.event.write(1);
            }
        })?;
        Ok(relay)
    }
}

impl AsFd for FutexRelay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}

impl Wakeup for FutexRelay {
    fn clear(&self) {
        // The read fails only if there was no wake-up to clear.
        let _ = self.0.event.read();
    }
}

impl Drop for FutexRelay {
    fn drop(&mut self) {
        self.0.is_done.store(true, Ordering::Relaxed);
        futex(&self.0.counters.block().calls, libc::FUTEX_WAKE, i32::MAX.cast_unsigned());
    }
}

/// A futex operation on the word's low 32 bits. A wait times out after a second, so that a missed
/// wake-up cannot block the thread forever.
fn futex(word: &Word, operation: i32, value: u32) {
    let timeout = libc::timespec { tv_sec: 1, tv_nsec: 0 };
    // SAFETY: the word and the timeout outlive the call, which writes to neither.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            std::ptr::from_ref(word),
            operation,
            value,
            &raw const timeout,
        )
    };
}

//! Waiting for a descriptor on the observer's runtime.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) fn readable<T: AsFd + AsRawFd + 'static>(source: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: a `'static` value that is `AsFd` owns its descriptor, and none of ours replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}

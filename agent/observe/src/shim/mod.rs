//! The receiving end of the PMPI library, or *shim*. The protocol is in [`lockstep_abi::shim`].
//!
//! The observer uses this from its event loop. A rank's parent process can use it with no observer,
//! thread or runtime: preload the file that [`locate`] finds, put the address of a
//! [`ShimListener`] in the rank's environment, and call [`ShimListener::take_own_rank`].

mod counters;
mod library;
mod socket;

use std::os::fd::OwnedFd;

use lockstep_abi::shim::Segment;

pub use self::counters::{ShimCounters, ShimReading, ShimTimes};
pub use self::library::locate;
pub(crate) use self::socket::ShimConnection;
pub use self::socket::ShimListener;
use crate::counters::memory::Shared;
use crate::discover::scan::Unobservable;

/// Maps a rank's segment for the observer.
pub(crate) fn map_segment(memory: OwnedFd) -> Result<Shared<Segment>, Unobservable> {
    let refusal = |bad| Unobservable::new("bad_segment", format!("its PMPI library {bad}"));
    Ok(ShimCounters::map(memory).map_err(refusal)?.segment)
}

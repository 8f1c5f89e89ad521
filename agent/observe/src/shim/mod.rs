//! The receiving end of the PMPI library, or *shim*. The protocol is in [`lockstep_abi::shim`].
//!
//! The observer uses this from its event loop. A rank's parent process can use it with no observer,
//! thread or runtime: preload the file that [`locate`] finds, put the address of a
//! [`ShimListener`] in the rank's environment, and call [`ShimListener::take_own_rank`].

mod counters;
mod library;
mod socket;
mod wakeup;

pub(crate) use self::counters::BadSegment;
pub use self::counters::{ShimCounters, ShimReading, ShimTimes};
pub use self::library::locate;
pub(crate) use self::socket::ShimConnection;
pub use self::socket::ShimListener;

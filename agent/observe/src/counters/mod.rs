//! The shared memory in which a rank's calls are counted, and the clock that times them.
//!
//! The BPF programs and the PMPI library fill the same blocks (see [`lockstep_abi`]). `probe` and
//! `shim` each implement [`CallCounters`], and the rest of the observer reads both through that trait.

mod clock;
mod memory;
mod monitor;
mod source;
mod thread;
mod trace;

pub use self::clock::RankClock;
pub(crate) use self::memory::Shared;
pub use self::monitor::RankMonitor;
pub(crate) use self::source::{CallCounters, Wakeup};
pub(crate) use self::thread::ThreadCounters;
pub(crate) use self::trace::TraceReader;

//! The interface to a source that counts calls: the probes or the PMPI library.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use lockstep_abi::{Function, RankBlock};
use lockstep_model::Route;

use super::thread::ThreadCounters;
use crate::reading::RecordingCost;

/// One rank's blocks, which the source writes while the observer reads them.
pub(crate) trait CallCounters: Send + Sync {
    fn route(&self) -> Route;

    fn block(&self) -> &RankBlock;

    /// The clock that the source timestamps calls with. It keeps running while the rank is frozen.
    fn time(&self) -> u64;

    /// Visits each thread that has called MPI. Callers use `each_thread`, which takes any closure.
    fn visit_threads(&self, visit: &mut dyn FnMut(ThreadCounters));

    fn cost(&self) -> RecordingCost;

    /// Whether the calls of this function go uncounted at the moment.
    fn is_muted(&self, function: Function) -> bool;

    /// Whether the first call that was seen came with no `MPI_Init` before it.
    fn missed_init(&self) -> bool;

    /// Opens the channel by which the source reports that the rank has begun a call.
    fn wakeup(self: Arc<Self>) -> io::Result<Arc<dyn Wakeup>>;
}

impl dyn CallCounters {
    pub fn each_thread(&self, mut visit: impl FnMut(ThreadCounters)) {
        self.visit_threads(&mut visit);
    }
}

/// A descriptor that becomes readable when a monitored rank begins a call.
pub(crate) trait Wakeup: AsFd + Send + Sync {
    /// Makes the descriptor unreadable again.
    fn clear(&self);
}

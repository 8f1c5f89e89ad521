//! Stands in for the call counters of a rank that only the sampler sees.

use std::io;
use std::sync::Arc;

use lockstep_abi::Function;
use lockstep_abi::RankBlock;
use lockstep_model::Route;
use lockstep_sys::clock::kernel_monotonic_ns;

use crate::counters::{CallCounters, ThreadCounters, Wakeup};
use crate::reading::RecordingCost;

/// Its block holds only the rank's start, its end and its frozen time.
pub(crate) struct NoCounters {
    route: Route,
    block: RankBlock,
}

impl NoCounters {
    pub fn new(route: Route) -> Self {
        Self { route, block: RankBlock::default() }
    }
}

impl CallCounters for NoCounters {
    fn route(&self) -> Route {
        self.route
    }

    fn block(&self) -> &RankBlock {
        &self.block
    }

    fn time(&self) -> u64 {
        kernel_monotonic_ns()
    }

    fn visit_threads(&self, _: &mut dyn FnMut(ThreadCounters)) {}

    fn cost(&self) -> RecordingCost {
        RecordingCost::TotalNs(0.0)
    }

    fn is_muted(&self, _: Function) -> bool {
        true
    }

    fn missed_init(&self) -> bool {
        false
    }

    fn wakeup(self: Arc<Self>) -> io::Result<Arc<dyn Wakeup>> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "the rank's calls are not counted"))
    }
}

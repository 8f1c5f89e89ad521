//! Maps and reads the shared memory in which the PMPI library counts a rank's calls.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use lockstep_abi::Function;
use lockstep_abi::RankBlock;
use lockstep_abi::shim::{Segment, VERSION};
use lockstep_model::Route;
use lockstep_sys::clock::monotonic_ns;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::wakeup::FutexRelay;
use crate::counters::{CallCounters, Shared, ThreadCounters, Wakeup};
use crate::reading::RecordingCost;

/// Why a rank's shared memory was not mapped. The text completes "its PMPI library ...".
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadSegment {
    #[error("sent memory that is not sealed")]
    Unsealed,
    #[error("sent memory that cannot be mapped: {0}")]
    Unmappable(io::Error),
    #[error("is from another version of Lockstep")]
    OtherVersion,
}

/// The counters of one rank. The rank can write anything to them, so no value is trusted.
pub struct ShimCounters {
    segment: Shared<Segment>,
}

/// A rank's clock and its time in MPI so far, to be given to [`ShimCounters::between`].
#[derive(Clone, Copy, Debug)]
pub struct ShimReading {
    now: u64,
    in_mpi_ns: u64,
}

/// A period of a rank's life.
#[derive(Clone, Copy, Debug)]
pub struct ShimTimes {
    /// The period's length.
    pub wall: Duration,
    /// The part of the period in which any thread was in an MPI call.
    pub in_mpi: Duration,
}

impl ShimCounters {
    /// Maps the memory that a rank has sent. A file that can shrink is refused, since reading past
    /// its end would kill this process with `SIGBUS`.
    pub(crate) fn map(memory: OwnedFd) -> Result<Self, BadSegment> {
        let file = File::from(memory);
        let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
            || !fstatfs(&file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
        {
            return Err(BadSegment::Unsealed);
        }
        if !file.metadata().is_ok_and(|file| file.len() == size_of::<Segment>() as u64) {
            return Err(BadSegment::OtherVersion);
        }
        let segment = Shared::<Segment>::map(file.as_fd(), 0).map_err(BadSegment::Unmappable)?;
        if segment.version.get() != VERSION {
            return Err(BadSegment::OtherVersion);
        }
        Ok(Self { segment })
    }

    /// Reads the counters now.
    pub fn read(&self) -> ShimReading {
        self.read_at(self.segment.clock.now(monotonic_ns))
    }

    fn read_at(&self, now: u64) -> ShimReading {
        ShimReading { now, in_mpi_ns: self.segment.rank.any_inside.read(now) }
    }

    /// The period between two readings. `None` if the rank has not started or has missed calls.
    pub fn between(&self, from: ShimReading, to: ShimReading) -> Option<ShimTimes> {
        let rank = &self.segment.rank;
        let wall = Duration::from_nanos(to.now.checked_sub(from.now)?);
        let in_mpi = Duration::from_nanos(to.in_mpi_ns.checked_sub(from.in_mpi_ns)?).min(wall);
        let is_whole = rank.started_at.get() != 0 && rank.unrecorded.get() == 0;
        is_whole.then_some(ShimTimes { wall, in_mpi })
    }

    /// The period from `MPI_Init` to `MPI_Finalize`. `None` also if the rank did not get that far.
    pub fn whole_life(&self) -> Option<ShimTimes> {
        let rank = &self.segment.rank;
        let start = ShimReading { now: rank.started_at.get(), in_mpi_ns: 0 };
        self.between(start, self.read_at(rank.finished_at.get()))
    }
}

impl CallCounters for ShimCounters {
    fn route(&self) -> Route {
        Route::Pmpi
    }

    fn block(&self) -> &RankBlock {
        &self.segment.rank
    }

    fn time(&self) -> u64 {
        self.segment.clock.now(monotonic_ns)
    }

    fn visit_threads(&self, visit: &mut dyn FnMut(ThreadCounters)) {
        let used = self.segment.threads.iter().take(self.segment.rank.threads.get() as usize);
        for (index, block) in (0..).zip(used) {
            let spans = self.segment.spans.get(index as usize);
            visit(ThreadCounters { index, tid: None, block, spans });
        }
    }

    fn cost(&self) -> RecordingCost {
        RecordingCost::PerCallPs(self.segment.call_cost_ps.get())
    }

    fn is_muted(&self, _: Function) -> bool {
        false
    }

    fn missed_init(&self) -> bool {
        false
    }

    fn wakeup(self: Arc<Self>) -> io::Result<Arc<dyn Wakeup>> {
        Ok(Arc::new(FutexRelay::start(self)?))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::fuzz::segment_file;

    #[test]
    fn memory_that_could_fault_is_refused() {
        let refusal = |file: File| ShimCounters::map(file.into()).err().map(|it| it.to_string());
        assert_eq!(refusal(segment_file()), None);

        let (unsealed, longer, newer) =
            (tempfile::tempfile().unwrap(), segment_file(), segment_file());
        unsealed.write_all_at(&VERSION.to_ne_bytes(), 0).unwrap();
        unsealed.set_len(size_of::<Segment>() as u64).unwrap();
        longer.set_len(size_of::<Segment>() as u64 + 8).unwrap();
        newer.write_all_at(&(VERSION + 1).to_ne_bytes(), 0).unwrap();
        assert!(refusal(unsealed).unwrap().ends_with("not sealed"));
        for file in [longer, newer] {
            assert!(refusal(file).unwrap().contains("another version"));
        }
    }
}

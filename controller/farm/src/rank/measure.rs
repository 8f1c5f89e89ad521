//! Measures a rank's time in MPI, with the PMPI library and the observer's receiver for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use lockstep_model::{Efficiency, RankTotals};
use lockstep_observe::shim::{self, ShimTimes};
use serde::{Deserialize, Serialize};

/// A rank's time in a task, and the part of it inside MPI.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RankTimes {
    wall_s: f64,
    mpi_s: f64,
}

impl From<ShimTimes> for RankTimes {
    fn from(times: ShimTimes) -> Self {
        Self { wall_s: times.wall.as_secs_f64(), mpi_s: times.in_mpi.as_secs_f64() }
    }
}

/// A task's efficiency, from the times of its ranks. `None` unless every rank was measured, since a
/// figure for some ranks would be mistaken for the whole task's.
pub fn efficiency(ranks: impl Iterator<Item = Option<RankTimes>>) -> Option<Efficiency> {
    let totals =
        |RankTimes { wall_s, mpi_s }| RankTotals { wall_s, mpi_s, ..RankTotals::default() };
    Efficiency::of(&ranks.map(|times| times.map(totals)).collect::<Option<Vec<_>>>()?)
}

/// The PMPI library on this node, if the task is measured and the library is usable.
///
/// Each rank looks for itself. The coordinator's copy may have been unpacked into its own `/tmp`,
/// and on another node any user could have put a file at that path.
pub fn find_shim(is_measured: bool) -> Option<PathBuf> {
    is_measured.then(shim::locate)?.ok()
}

/// The value of `LD_PRELOAD` with the PMPI library added. It goes first, since it forwards each
/// call to any other PMPI tool.
pub fn preload(shim: &Path) -> OsString {
    let mut value = OsString::from(shim);
    value.extend(std::env::var_os("LD_PRELOAD").into_iter().flat_map(|rest| [":".into(), rest]));
    value
}

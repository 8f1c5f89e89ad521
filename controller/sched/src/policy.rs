//! The policies for sharing cores, and the limits on the length of a slice.

use std::time::Duration;

/// The shortest slice. Below this, freezing and thawing take much of the slice.
pub const MIN_SLICE: Duration = Duration::from_millis(1);

/// The longest that a job may wait for its turn. Transport timers keep running while it is frozen,
/// and UCX's UD transport gives up after 30 s.
pub const MAX_FREEZE: Duration = Duration::from_secs(10);

/// How jobs share the same cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// Like `Gang`, but jobs run together with waiting ranks parked where that measures faster.
    Adaptive,
    /// Jobs take turns in fixed slices, all ranks of a job together.
    Gang,
    /// One job after another.
    Serial,
    /// All at once: the kernel decides.
    None,
}

impl Policy {
    /// Every policy.
    pub const ALL: [Self; 4] = [Self::Adaptive, Self::Gang, Self::Serial, Self::None];

    /// The name used in flags and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Gang => "gang",
            Self::Serial => "serial",
            Self::None => "none",
        }
    }

    /// Whether the policy needs a freezer.
    pub const fn freezes(self) -> bool {
        matches!(self, Self::Adaptive | Self::Gang)
    }
}

/// Why a slice is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SliceError {
    /// The slice is below [`MIN_SLICE`].
    #[error("a slice of {0:?} would be spent on switching; use at least {MIN_SLICE:?}")]
    TooShort(Duration),
    /// A job would wait for longer than [`MAX_FREEZE`].
    #[error(
        "a slice of {slice:?} would keep each of {jobs} jobs frozen for more than \
         {MAX_FREEZE:?} at a time, which risks MPI transport timeouts; use a slice of at most \
         {}ms, or the serial policy",
        longest.as_millis()
    )]
    TooLong {
        /// The slice asked for.
        slice: Duration,
        /// How many jobs take turns.
        jobs: usize,
        /// The longest slice that would do.
        longest: Duration,
    },
}

/// The longest slice at which none of `jobs` jobs waits for longer than [`MAX_FREEZE`].
pub(crate) fn longest_slice(jobs: usize) -> Duration {
    let others = u32::try_from(jobs.saturating_sub(1)).unwrap_or(u32::MAX);
    MAX_FREEZE.checked_div(others).unwrap_or(Duration::MAX)
}

pub(crate) fn check_slice(slice: Duration, jobs: usize) -> Result<(), SliceError> {
    match longest_slice(jobs) {
        _ if slice < MIN_SLICE => Err(SliceError::TooShort(slice)),
        longest if slice > longest => Err(SliceError::TooLong { slice, jobs, longest }),
        _ => Ok(()),
    }
}

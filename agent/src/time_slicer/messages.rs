//! The messages between the time slicer and the supervisor.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::{Description, JobId, Plans, SharingEvent, SharingTotals, Time};
use lockstep_observe::Notice;

use super::eligibility::Part;
use crate::freezer::Leaf;

/// What the engine is told.
pub(crate) enum SlicerCommand {
    /// A job is about to be launched.
    Admit(JobId),
    Describe(JobId, Description),
    Notice(Notice),
    AddLeaf(JobId, Part, Leaf),
    /// Answered by [`SlicerEvent::LeafRemoved`].
    RemoveLeaf(JobId, Part),
    Plans(Plans),
    /// The answer to [`SlicerEvent::WarningDue`].
    Warned(JobId),
    /// Answered by [`SlicerEvent::Counted`].
    Count,
    /// Answered by [`SlicerEvent::Totals`].
    Totals,
    /// Never freeze this job again.
    Release(JobId),
    /// Answered by [`SlicerEvent::Retired`].
    Retire(JobId),
    Stop,
}

/// What it tells.
pub(crate) enum SlicerEvent {
    /// For the controller.
    Sharing(SharingEvent),
    /// The job must be told that it is about to be frozen.
    WarningDue(JobId),
    /// How long each job had been frozen by then.
    Counted(Time, BTreeMap<JobId, Duration>),
    /// Also sent before each [`Retired`](Self::Retired).
    Totals(SharingTotals),
    /// The leaf is thawed and closed.
    LeafRemoved(JobId, Part),
    /// The job is thawed and forgotten, after this much frozen time.
    Retired(JobId, Duration),
}

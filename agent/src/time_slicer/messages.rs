//! The messages between the time slicer and the supervisor.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::{Description, JobId, Plans, SharingEvent, SharingTotals, Time};
use lockstep_observe::StageChange;

use super::eligibility::FreezeUnit;
use crate::freezer::Leaf;

/// A command to the time slicer.
pub(crate) enum SlicerCommand {
    /// A job is about to be launched.
    Admit(JobId),
    Describe(JobId, Description),
    StageChanged(StageChange),
    AddLeaf(JobId, FreezeUnit, Leaf),
    /// Answered by [`SlicerEvent::LeafRemoved`].
    RemoveLeaf(JobId, FreezeUnit),
    Plans(Plans),
    /// The answer to [`SlicerEvent::WarningDue`]: the job has been sent its signal.
    Warned(JobId),
    /// Answered by [`SlicerEvent::FrozenTimes`].
    FrozenTimes,
    /// Answered by [`SlicerEvent::Totals`].
    Totals,
    /// Never freeze this job again.
    Release(JobId),
    /// Answered by [`SlicerEvent::Retired`].
    Retire(JobId),
    Stop,
}

/// A message from the time slicer to the supervisor.
pub(crate) enum SlicerEvent {
    /// A message to pass on to the controller.
    Sharing(SharingEvent),
    /// The job must be told that it is about to be frozen.
    WarningDue(JobId),
    /// Each job's total frozen time at the given moment.
    FrozenTimes(Time, BTreeMap<JobId, Duration>),
    /// The counts of switches and parks. Also sent before each [`Retired`](Self::Retired).
    Totals(SharingTotals),
    /// Parking has begun or ended for a job, which changes the budget of its probes.
    MonitorsChanged,
    /// The leaf is thawed and closed.
    LeafRemoved(JobId, FreezeUnit),
    /// The job is thawed and forgotten. The duration is its total frozen time.
    Retired(JobId, Duration),
}

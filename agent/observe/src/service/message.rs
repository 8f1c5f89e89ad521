//! Everything that the event loop can be told or asked.

use std::sync::mpsc::SyncSender;

use lockstep_model::inspection::Inspection;
use lockstep_model::{JobId, JobTotals, Lending};

use super::api::ObserverSnapshot;
use super::resolver::Resolved;
use super::sampling::SamplerUpdate;
use super::symbolize::SiteNames;
use crate::account::{JobKey, JobView};
use crate::binary::FileVersion;
use crate::discover::{Bystander, MmapEvent, OwnedProcess, ProcessScan};
use crate::inspect::RankList;
use crate::probe::Relinked;
use crate::shim::{BadSegment, ShimCounters};

/// Names one entry of the process table. A task can report after its process has run `exec` or its
/// id has been reused, and the serial number tells such a report from a current one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProcessKey {
    pub pid: u32,
    pub serial: u64,
}

/// An MPI library's file, with the inode number that mappings show for it.
pub(super) type LibraryKey = (u64, FileVersion);

pub(super) type Outbox = tokio::sync::mpsc::Sender<LoopMessage>;

pub(super) enum LoopMessage {
    // Requests from the methods of `Observer`.
    Snapshot(SyncSender<ObserverSnapshot>),
    Live(SyncSender<Vec<JobView>>),
    RecentlyEnded(SyncSender<Vec<JobView>>),
    RankList(String, SyncSender<Option<RankList>>),
    Track(String, Option<JobId>),
    Finish(JobId, SyncSender<JobTotals>),
    Bill(String, Lending),
    ParkingChanged,
    Stop,

    // Input from the kernel and from ranks. A bare number is a process id.
    /// The BPF programs have written events or log records.
    ProbeEvents,
    MmapEvents(Vec<MmapEvent>),
    ShimConnected(u32, OwnedProcess, Result<ShimCounters, BadSegment>),
    /// The PMPI library says that its rank has started or finished.
    ShimStageChanged(u32),
    Exited(ProcessKey),

    // Results from workers.
    Scanned(u32, Box<ProcessScan>),
    /// A scan has passed its deadline, and is still running.
    ScanStalled(u32, OwnedProcess),
    Relinked(ProcessKey, Relinked),
    SharedRelinked(LibraryKey, Relinked),
    /// The result of a search for bystanders, and whether it covered every process.
    Checked(LibraryKey, Option<Bystander>, bool),
    SamplerUpdated(ProcessKey, SamplerUpdate),
    Resolved(ProcessKey, Resolved),
    Symbolized(JobKey, SiteNames),
    Inspected(JobKey, Inspection),
}

//! The state that the supervisor keeps for every kind of job.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{Exit, JobId, SharingEvent, SharingTotals, Slot, Time};
use lockstep_observe::{Observer, StageChange};
use tokio::sync::mpsc::{Sender, UnboundedSender};
use tokio::sync::watch;

use super::job::SupervisedJob;
use crate::freezer::Freezer;
use crate::guardian::Guardian;
use crate::time_slicer::{SlicerCommand, SlicerEvent, TimeSlicerThread};

/// A message to the supervisor from another thread of the agent.
pub(crate) enum SupervisorInput {
    Process(StageChange),
    /// A child job's command exited at this time.
    Exited(JobId, Exit, Time),
    Slicer(SlicerEvent),
}

/// The parts of an agent that exist only if it may freeze jobs.
pub(crate) struct Slicing {
    /// Declared first so that it is dropped first: cgroups must be thawed before they are removed.
    pub(crate) slicer: TimeSlicerThread,
    pub(crate) freezer: Freezer,
}

/// When usage samples are due.
#[derive(Default)]
pub(super) struct SampleSchedule {
    /// The interval that the controller asked for, if it wants samples.
    pub(super) interval: Option<Duration>,
    pub(super) next: Time,
    /// Samples before this time cover interactive jobs only.
    pub(super) next_full: Time,
}

/// The jobs of one agent. `E` is the type of the events that its controller takes.
pub(crate) struct Supervisor<E> {
    pub(super) slicing: Option<Slicing>,
    pub(super) observer: Arc<Observer>,
    pub(super) inputs: UnboundedSender<SupervisorInput>,
    pub(super) jobs: BTreeMap<JobId, SupervisedJob>,
    /// Events that the main loop has yet to send to the controller.
    pub(super) outbox: Vec<E>,
    /// The slots of the latest plans.
    pub(super) slots: Vec<Slot>,
    pub(super) samples: SampleSchedule,
    pub(super) cores: u32,
    pub(super) totals: watch::Sender<SharingTotals>,
}

impl<E: From<SharingEvent>> Supervisor<E> {
    pub(crate) fn new(
        slicing: Option<Slicing>,
        observer: Arc<Observer>,
        inputs: UnboundedSender<SupervisorInput>,
        totals: watch::Sender<SharingTotals>,
    ) -> Self {
        let (jobs, outbox, slots, samples) = Default::default();
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        Self { slicing, observer, inputs, jobs, outbox, slots, samples, cores, totals }
    }

    /// Starts to supervise a job.
    pub(super) fn add_job(&mut self, id: JobId, job: SupervisedJob) {
        self.jobs.insert(id, job);
        self.publish_description(id);
    }

    /// Sends a job's description to the time slicer and to the controller.
    pub(super) fn publish_description(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        self.tell_slicer(SlicerCommand::Describe(id, job.description()));
        self.emit(SharingEvent::Described(id, job.description()));
    }

    pub(super) fn tell_slicer(&self, order: SlicerCommand) {
        if let Some(slicing) = &self.slicing {
            slicing.slicer.commands.send(order);
        }
    }

    pub(super) fn guardian(&self) -> Option<&Guardian> {
        self.slicing.as_ref().map(|slicing| slicing.freezer.guardian())
    }

    /// Queues an event for the controller.
    pub(super) fn emit(&mut self, event: impl Into<E>) {
        self.outbox.push(event.into());
    }

    pub(super) fn warn_cannot_freeze(&mut self, job: JobId, cause: impl Display) {
        let text = format!("job {job} cannot be frozen and runs freely: {cause}");
        self.emit(SharingEvent::Warning(text));
    }

    /// Sends the queued events. Returns `false` if the controller has gone.
    pub(super) async fn flush(&mut self, controller: &Sender<E>) -> bool {
        for event in std::mem::take(&mut self.outbox) {
            if controller.send(event).await.is_err() {
                return false;
            }
        }
        true
    }
}

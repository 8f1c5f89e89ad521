//! The supervisor's main loop for a controller in the same process, as in `lockstep run` and
//! `corun`. Its jobs are child processes of the agent.

use std::ffi::OsStr;

use lockstep_model::{Exit, JobId, JobResult, Plans, SharingEvent, SharingTotals, Time};
use lockstep_observe::JOB_VARIABLE;
use lockstep_sys::clock::now;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver};

use super::job::SupervisedJob;
use super::leader::Leader;
use super::lifecycle::Wakeups;
use super::rank_search::RankSearch;
use super::state::{Supervisor, SupervisorInput};
use crate::spawn::{self, ChildPlacement, LaunchError, SpawnRequest};
use crate::sudo::Caller;
use crate::time_slicer::SlicerCommand;

/// An order from a controller in the same process.
#[derive(Debug)]
pub enum LocalOrder {
    /// Start a job. [`LocalEvent::Ended`] or [`LocalEvent::SpawnFailed`] always follows.
    Spawn(SpawnRequest),
    /// Replace the current plans.
    Plans(Plans),
    /// Thaw a job for good, and send it a signal.
    Signal {
        /// The job.
        job: JobId,
        /// The signal's number.
        signal: i32,
        /// When the agent's whole process group received this signal, as it does on Ctrl-C. A job
        /// that was in the group at that time is not signalled twice.
        group_signalled_at: Option<Time>,
    },
    /// Thaw a job and kill all its processes.
    Kill(JobId),
}

/// An event for a controller in the same process.
#[derive(Debug)]
pub enum LocalEvent {
    /// An input for the scheduling policy, or a warning.
    Sharing(SharingEvent),
    /// The time slicer's totals so far. If the agent can freeze, they precede each `Ended`.
    Totals(SharingTotals),
    /// A job has ended.
    Ended(Box<JobResult>),
    /// A job could not be started.
    SpawnFailed(JobId, LaunchError),
}

impl From<SharingEvent> for LocalEvent {
    fn from(event: SharingEvent) -> Self {
        Self::Sharing(event)
    }
}

/// Runs until the controller closes its channels. Any jobs that remain then run on, thawed.
pub(crate) async fn run(
    mut supervisor: Supervisor<LocalEvent>,
    caller: Option<Caller>,
    inputs: UnboundedReceiver<SupervisorInput>,
    mut orders: Receiver<LocalOrder>,
    controller: Sender<LocalEvent>,
) {
    let mut wakeups = Wakeups::new(inputs);
    while supervisor.flush(&controller).await {
        tokio::select! {
            order = orders.recv() => match order {
                Some(order) => supervisor.handle_order(order, caller.as_ref()),
                None => return,
            },
            ended = supervisor.step(&mut wakeups) => {
                if let Some((result, leader)) = ended {
                    supervisor.report_end(result, leader);
                }
            }
        }
        supervisor.retire_ended_jobs(&wakeups);
    }
}

impl Supervisor<LocalEvent> {
    fn handle_order(&mut self, order: LocalOrder, caller: Option<&Caller>) {
        match order {
            LocalOrder::Spawn(request) => {
                if let Err(error) = self.spawn(&request, caller) {
                    self.observer.finish(request.job);
                    self.tell_slicer(SlicerCommand::Retire(request.job));
                    self.emit(LocalEvent::SpawnFailed(request.job, error));
                }
            }
            LocalOrder::Plans(plans) => self.follow_plans(plans),
            LocalOrder::Signal { job, signal, group_signalled_at } => {
                self.signal(job, signal, group_signalled_at);
            }
            LocalOrder::Kill(job) => self.kill(job),
        }
    }

    fn spawn(
        &mut self,
        request: &SpawnRequest,
        caller: Option<&Caller>,
    ) -> Result<(), LaunchError> {
        let job = request.job;
        let preloaded = match caller {
            Some(caller) => caller.environment.get(OsStr::new("LD_PRELOAD")).cloned(),
            None => std::env::var_os("LD_PRELOAD"),
        };
        let environment = self.observer.prepare(job, preloaded);
        let mark = environment.iter().find(|(name, _)| name == JOB_VARIABLE);
        let mark = mark.map(|(_, value)| value.to_string_lossy().into_owned()).unwrap_or_default();
        self.tell_slicer(SlicerCommand::Admit(job));
        let placement = match self.slicing.as_ref().map(|slicing| slicing.freezer.add_child(job)) {
            Some(Ok(placement)) => placement,
            Some(Err(cause)) => {
                self.warn_cannot_freeze(job, cause);
                ChildPlacement::Here
            }
            None => ChildPlacement::Here,
        };
        // Start the waiting thread first, so that we never start a job that we cannot wait for.
        let (send_pid, pid) = std::sync::mpsc::sync_channel(1);
        let inputs = self.inputs.clone();
        let wait = move || {
            let Ok(pid) = pid.recv() else { return };
            // Waiting fails only if `SIGCHLD` is ignored, and the kernel discarded the exit status.
            let exit = spawn::wait_for_exit(pid).unwrap_or(Exit::Code(u8::MAX));
            let _ = inputs.send(SupervisorInput::Exited(job, exit, now()));
        };
        std::thread::Builder::new().name(format!("job-{job}")).spawn(wait).map_err(|error| {
            LaunchError { exit_code: 126, reason: format!("cannot start a thread: {error}") }
        })?;

        let began = now();
        let child = spawn::spawn(request, environment, placement, caller)?;
        self.observer.follow(job, child.id());
        let _ = send_pid.send(child.id());
        let described = (request.flagged, request.inherited);
        let search = RankSearch::start(child.id(), mark, self.observer.shim().1.map(Into::into));
        let mut supervised = SupervisedJob::new(Leader::Child(child), described, began, now());
        supervised.search = search.ok();
        self.add_job(job, supervised);
        Ok(())
    }

    fn report_end(&mut self, result: JobResult, leader: Leader) {
        if let Leader::Child(mut child) = leader {
            // This only reaps the zombie: its exit status is in `result` already.
            let _ = child.wait();
        }
        if self.slicing.is_some() {
            let totals = self.totals.borrow().clone();
            self.emit(LocalEvent::Totals(totals));
        }
        self.emit(LocalEvent::Ended(result.into()));
    }
}

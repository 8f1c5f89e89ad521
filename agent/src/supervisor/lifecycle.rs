//! The steps that every kind of job goes through: following plans, taking signals, and ending.

use std::time::Duration;

use lockstep_model::{JobId, JobResult, Plans, SharingEvent, Slot, Time};
use lockstep_observe::StageChange;
use lockstep_sys::clock::now;
use nix::sys::signal::Signal;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Interval, MissedTickBehavior};

use super::job::JobEnding;
use super::leader::Leader;
use super::state::{Slicing, Supervisor, SupervisorInput};
use crate::time_slicer::{ProcessStage, SlicerCommand, SlicerEvent};

/// How often jobs are polled while they share cores or are ending.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A timer that does not catch up on the ticks that it missed.
pub(super) fn interval(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

/// The sources that wake the supervisor, apart from its controller and its keepers.
pub(super) struct Wakeups {
    inputs: UnboundedReceiver<SupervisorInput>,
    polls: Interval,
}

impl Wakeups {
    pub(super) fn new(inputs: UnboundedReceiver<SupervisorInput>) -> Self {
        Self { inputs, polls: interval(POLL_INTERVAL) }
    }
}

impl<E: From<SharingEvent>> Supervisor<E> {
    /// Waits for one input or timer, and handles it. Returns a job if that step ended it.
    ///
    /// Safe to cancel: nothing is awaited once an input has been taken.
    pub(super) async fn step(&mut self, wakeups: &mut Wakeups) -> Option<(JobResult, Leader)> {
        let is_polling =
            self.jobs.values().any(|job| self.slicing.is_some() || job.ending.is_some());
        let pause = self.next_usage_sample().map(|due| due.since(now()));
        tokio::select! {
            Some(input) = wakeups.inputs.recv() => return self.handle_input(input),
            _ = wakeups.polls.tick(), if is_polling => {
                self.find_plain_commands();
                self.tell_slicer(SlicerCommand::Totals);
            }
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {
                self.begin_usage_sample();
            }
        }
        None
    }

    pub(super) fn follow_plans(&mut self, plans: Plans) {
        let slots: Vec<Slot> = plans.plans.iter().flat_map(|plan| plan.slots.clone()).collect();
        // The order of the slots depends on when the plan arrived, so it is ignored.
        if slots.len() != self.slots.len() || !slots.iter().all(|slot| self.slots.contains(slot)) {
            // Sample at once, to separate the usage under the old slots from that under the new.
            self.samples = Default::default();
        }
        (self.slots, self.samples.interval) = (slots, plans.usage_interval);
        self.tell_slicer(SlicerCommand::Plans(plans));
    }

    /// Thaws a job for good, and sends it a signal.
    pub(super) fn signal(&mut self, id: JobId, signal: i32, group_signalled_at: Option<Time>) {
        self.tell_slicer(SlicerCommand::Release(id));
        if let (Some(job), Ok(signal)) = (self.jobs.get_mut(&id), Signal::try_from(signal)) {
            job.signal(signal, group_signalled_at);
        }
    }

    /// Thaws a job for good, and kills its processes.
    pub(super) fn kill(&mut self, id: JobId) {
        self.tell_slicer(SlicerCommand::Release(id));
        if let Some(job) = self.jobs.get_mut(&id) {
            job.kill();
        }
    }

    /// Asks the time slicer to drop each job that is over. Its answer completes the job.
    pub(super) fn retire_ended_jobs(&mut self, wakeups: &Wakeups) {
        // The observer's last messages about a job may still be queued behind the job's exit.
        if !wakeups.inputs.is_empty() {
            return;
        }
        let over = self.jobs.iter_mut().filter(|(_, job)| !job.retiring && job.is_over(now()));
        for (&id, job) in over {
            job.retiring = true;
            if let Some(slicing) = &self.slicing {
                slicing.slicer.commands.send(SlicerCommand::Retire(id));
            } else {
                let retired = SlicerEvent::Retired(id, Duration::ZERO);
                let _ = self.inputs.send(SupervisorInput::Slicer(retired));
            }
        }
    }

    fn handle_input(&mut self, input: SupervisorInput) -> Option<(JobResult, Leader)> {
        match input {
            SupervisorInput::Process(StageChange { job, pid, stage }) => {
                self.follow_process(job, pid, ProcessStage::of(&stage));
                self.jobs.entry(job).and_modify(|job| job.follow_clock(pid, stage));
            }
            SupervisorInput::Exited(id, exit, at) => {
                self.tell_slicer(SlicerCommand::Release(id));
                if let Some(job) = self.jobs.get_mut(&id) {
                    job.ending = Some(JobEnding { at, exit: Some(exit) });
                }
            }
            SupervisorInput::Slicer(event) => return self.handle_slicer_event(event),
        }
        None
    }

    fn handle_slicer_event(&mut self, event: SlicerEvent) -> Option<(JobResult, Leader)> {
        match event {
            SlicerEvent::Sharing(event) => {
                if let SharingEvent::Schedulable { job, schedulable } = event {
                    self.jobs.entry(job).and_modify(|job| job.schedulable = schedulable);
                }
                self.emit(event);
            }
            SlicerEvent::FrozenTimes(at, frozen) => self.finish_usage_sample(at, &frozen),
            SlicerEvent::Totals(totals) => {
                self.totals.send_replace(totals);
            }
            SlicerEvent::WarningDue(id) => {
                if let Some(job) = self.jobs.get(&id) {
                    job.warn_of_freeze();
                }
                self.tell_slicer(SlicerCommand::Warned(id));
            }
            SlicerEvent::MonitorsChanged => self.observer.follow_monitors(),
            SlicerEvent::LeafRemoved(job, part) => self.remove_leaf_cgroup(job, part),
            SlicerEvent::Retired(job, frozen) => return self.complete(job, frozen),
        }
        None
    }

    /// Removes a job that the time slicer has thawed and dropped, and collects its result.
    fn complete(&mut self, id: JobId, frozen: Duration) -> Option<(JobResult, Leader)> {
        let job = self.jobs.remove(&id);
        let totals = job.is_some().then(|| self.observer.finish(id));
        if let Some(Slicing { freezer, .. }) = &mut self.slicing {
            freezer.remove_whole(job.as_ref().and_then(|job| job.leader.id()));
            freezer.remove_job(id);
        }
        // A job that failed to start had only its cgroup to remove.
        let (mut job, mut totals) = job.zip(totals)?;
        if let Some(search) = job.search.take()
            && totals.ranks.is_empty()
            && totals.unobserved.is_empty()
        {
            totals.unobserved = search.reasons();
        }
        let JobEnding { at, exit } = job.ending?;
        let (wall, description) = (at.since(job.began), job.description());
        let frozen = frozen.min(wall);
        let result = JobResult { job: id, exit, wall, frozen, description, totals, trouble: None };
        Some((result, job.leader))
    }
}

//! The queue of `lockstep run` and `corun`: decides when each job on one machine starts.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use lockstep_model::{Description, JobId, Plan, Time, UsageSample};

use crate::adaptive::AdaptiveStats;
use crate::planner::SlicePlanner;
use crate::policy::{Policy, SliceError};

/// An input to a [`LocalQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueEvent {
    /// Whether a job can be frozen. A job that cannot be frozen runs beside the others.
    Schedulable(JobId, bool),
    /// How a job asks to be scheduled.
    Described(JobId, Description),
    /// A job has ended, or could not start.
    Ended(JobId),
    /// Start no more jobs, and let every running job run freely.
    Drain,
}

/// What a [`LocalQueue`] asks its driver to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueueAction {
    /// Start a job.
    Launch(JobId),
    /// Replace the agent's plan.
    Plan(Plan),
}

/// Starts a fixed list of jobs, and hands those that run to the slice planner.
///
/// After each [`handle`](Self::handle), and at each [`deadline`](Self::deadline), call
/// [`poll`](Self::poll) until it returns `None`.
#[derive(Clone, Debug)]
pub struct LocalQueue {
    is_serial: bool,
    queued: VecDeque<JobId>,
    running: BTreeSet<JobId>,
    planner: SlicePlanner,
}

impl LocalQueue {
    /// Queues `jobs` in order.
    pub fn new(
        policy: Policy,
        slice: Duration,
        jobs: impl IntoIterator<Item = JobId>,
    ) -> Result<Self, SliceError> {
        let queued: VecDeque<JobId> = jobs.into_iter().collect();
        let planner = SlicePlanner::new(policy, slice, queued.len())?;
        Ok(Self { is_serial: policy == Policy::Serial, queued, running: BTreeSet::new(), planner })
    }

    /// Takes in an event. A late or repeated event changes nothing.
    pub fn handle(&mut self, now: Time, event: QueueEvent) {
        match event {
            QueueEvent::Schedulable(job, can) => self.planner.set_schedulable(now, job, can),
            QueueEvent::Described(job, description) => self.planner.describe(now, job, description),
            QueueEvent::Ended(job) => {
                self.running.remove(&job);
                self.planner.remove(now, [job]);
            }
            QueueEvent::Drain => {
                self.queued.clear();
                self.planner.remove(now, self.running.iter().copied());
            }
        }
    }

    /// Takes in a usage sample.
    pub fn observe(&mut self, now: Time, sample: &UsageSample) {
        self.planner.observe(now, sample);
    }

    /// How often the agent should take a usage sample, if at all.
    pub fn usage_interval(&self) -> Option<Duration> {
        let interval = UsageSample::INTERVAL / if self.planner.is_in_a_hurry() { 4 } else { 1 };
        self.planner.needs_usage_samples().then_some(interval)
    }

    /// What the adaptive policy has chosen so far.
    pub fn stats(&self) -> Option<&AdaptiveStats> {
        self.planner.stats()
    }

    /// The next action that is due at `now`.
    pub fn poll(&mut self, now: Time) -> Option<QueueAction> {
        if let Some(plan) = self.planner.poll(now) {
            return Some(QueueAction::Plan(plan));
        }
        if self.is_serial && !self.running.is_empty() {
            return None;
        }
        let job = self.queued.pop_front()?;
        self.running.insert(job);
        self.planner.add(job);
        Some(QueueAction::Launch(job))
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        self.planner.deadline()
    }

    /// The jobs that have been started and have not ended.
    pub fn running(&self) -> impl Iterator<Item = JobId> {
        self.running.iter().copied()
    }

    /// Whether no job runs or waits.
    pub fn is_done(&self) -> bool {
        self.queued.is_empty() && self.running.is_empty()
    }
}

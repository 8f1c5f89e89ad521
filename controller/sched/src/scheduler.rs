//! Shares one set of cores between a list of jobs.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use lockstep_model::{Description, JobId, Plan, Time, UsageSample};

use crate::adaptive::{Account, Adaptive};
use crate::policy::{Policy, SliceError, check_slice};
use crate::rotation::{Rotation, own_slot};

/// How long an agent follows a plan without hearing from the controller.
pub const LEASE: Duration = Duration::from_secs(3);

/// Two renewals can be lost before a lease runs out.
const RENEWAL: Duration = Duration::from_secs(1);

/// What the scheduler is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Whether a job can be frozen. One that cannot runs beside the others.
    Schedulable(JobId, bool),
    /// What a job says of itself.
    Described(JobId, Description),
    /// A job has ended, or could not start.
    Ended(JobId),
    /// Launch nothing more, and let every job run.
    Drain,
}

/// What the scheduler asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start a job.
    Launch(JobId),
    /// Replace the agents' plan.
    Plan(Plan),
}

/// After each [`handle`](Self::handle), and at each [`deadline`](Self::deadline), call
/// [`poll`](Self::poll) until it has nothing more.
#[derive(Clone, Debug)]
pub struct Scheduler {
    policy: Policy,
    slice: Duration,
    queued: VecDeque<JobId>,
    running: BTreeSet<JobId>,
    draining: bool,
    schedulable: BTreeSet<JobId>,
    adaptive: Option<Adaptive>,
    rotation: Rotation,
    send_plan_at: Option<Time>,
}

impl Scheduler {
    /// Queues `jobs` in order.
    pub fn new(
        policy: Policy,
        slice: Duration,
        jobs: impl IntoIterator<Item = JobId>,
    ) -> Result<Self, SliceError> {
        let queued: VecDeque<JobId> = jobs.into_iter().collect();
        if policy.freezes() {
            check_slice(slice, queued.len())?;
        }
        Ok(Self {
            policy,
            slice,
            queued,
            running: BTreeSet::new(),
            draining: false,
            schedulable: BTreeSet::new(),
            adaptive: (policy == Policy::Adaptive).then(Adaptive::default),
            rotation: Rotation::default(),
            send_plan_at: None,
        })
    }

    /// Takes in an event. One that is late or repeated changes nothing.
    pub fn handle(&mut self, now: Time, event: Event) {
        match event {
            Event::Schedulable(job, schedulable) => {
                if schedulable && self.running.contains(&job) {
                    self.schedulable.insert(job);
                } else {
                    self.schedulable.remove(&job);
                }
                self.adapt(|adaptive| adaptive.set_schedulable(job, schedulable));
            }
            Event::Described(job, what) => self.adapt(|adaptive| adaptive.describe(job, what)),
            Event::Ended(job) => {
                self.running.remove(&job);
                self.schedulable.remove(&job);
                self.adapt(|adaptive| adaptive.remove(job));
            }
            Event::Drain => {
                self.draining = true;
                self.queued.clear();
                for job in self.running.clone() {
                    self.adapt(|adaptive| adaptive.remove(job));
                }
            }
        }
        self.replan(now);
    }

    /// Takes in an agent's measurements, which only the adaptive policy needs.
    pub fn observe(&mut self, now: Time, census: &UsageSample) {
        self.adapt(|adaptive| adaptive.observe(now, census));
        self.replan(now);
    }

    /// What the adaptive policy has chosen, up to the last event.
    pub fn account(&self) -> Option<&Account> {
        self.adaptive.as_ref().map(Adaptive::account)
    }

    /// The next thing to do at `now`.
    pub fn poll(&mut self, now: Time) -> Option<Action> {
        if self.send_plan_at.is_some_and(|due| due <= now) {
            self.send_plan_at = self.rotation.is_needed().then(|| now + RENEWAL);
            return Some(Action::Plan(self.rotation.plan(now + LEASE)));
        }
        if self.policy == Policy::Serial && !self.running.is_empty() {
            return None;
        }
        let job = self.queued.pop_front()?;
        self.running.insert(job);
        self.adapt(|adaptive| adaptive.admit(job));
        Some(Action::Launch(job))
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        self.send_plan_at
    }

    /// Whether no job runs or waits.
    pub fn is_done(&self) -> bool {
        self.queued.is_empty() && self.running.is_empty()
    }

    fn adapt(&mut self, change: impl FnOnce(&mut Adaptive)) {
        self.adaptive.as_mut().map(change);
    }

    fn replan(&mut self, now: Time) {
        let (slots, first) = match &mut self.adaptive {
            Some(adaptive) => adaptive.decide(now, self.slice),
            None if self.policy.freezes() && !self.draining => {
                (self.schedulable.iter().map(|&job| own_slot(job, self.slice)).collect(), None)
            }
            None => (Vec::new(), None),
        };
        let was_needed = self.rotation.is_needed();
        if self.rotation.arrange(now, slots, first) && (was_needed || self.rotation.is_needed()) {
            self.send_plan_at = Some(now);
        }
    }
}

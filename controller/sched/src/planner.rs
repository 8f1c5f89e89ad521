//! Plans the time slices of jobs that share one set of cores.
//!
//! This is the only code that divides time between jobs: one machine and each group of jobs in a
//! cluster use it alike. The agent's time slicer carries out the plans.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_model::{Description, JobId, Plan, Time, UsageSample};

use crate::adaptive::{Adaptive, AdaptiveStats};
use crate::policy::{Policy, SliceError, check_slice};
use crate::rotation::{Rotation, own_slot};

/// How long an agent follows a plan without hearing from the controller.
pub const LEASE: Duration = Duration::from_secs(3);

/// How often a lease is renewed. Two renewals can be lost before the lease runs out.
const RENEWAL: Duration = Duration::from_secs(1);

/// Call [`poll`](Self::poll) after each change, and at each [`deadline`](Self::deadline).
/// A call that is late or repeated, or that names an unknown job, changes nothing.
#[derive(Clone, Debug)]
pub(crate) struct SlicePlanner {
    policy: Policy,
    slice: Duration,
    jobs: BTreeSet<JobId>,
    /// The jobs that can be frozen. Any other job runs beside them.
    schedulable: BTreeSet<JobId>,
    adaptive: Option<Adaptive>,
    rotation: Rotation,
    send_plan_at: Option<Time>,
}

impl SlicePlanner {
    /// Fails if `slice` is unsafe for `max_jobs` jobs that take turns.
    pub(crate) fn new(
        policy: Policy,
        slice: Duration,
        max_jobs: usize,
    ) -> Result<Self, SliceError> {
        if policy.freezes() {
            check_slice(slice, max_jobs)?;
        }
        let adaptive = (policy == Policy::Adaptive).then(Adaptive::default);
        let (jobs, schedulable, rotation, send_plan_at) = Default::default();
        Ok(Self { policy, slice, jobs, schedulable, adaptive, rotation, send_plan_at })
    }

    /// Adds a job. It gets a slot once it is schedulable.
    pub(crate) fn add(&mut self, job: JobId) {
        self.jobs.insert(job);
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.admit(job);
        }
    }

    /// Removes jobs, so that no plan freezes them.
    pub(crate) fn remove(&mut self, now: Time, jobs: impl IntoIterator<Item = JobId>) {
        for job in jobs {
            self.jobs.remove(&job);
            self.schedulable.remove(&job);
            if let Some(adaptive) = &mut self.adaptive {
                adaptive.remove(job);
            }
        }
        self.replan(now);
    }

    pub(crate) fn set_schedulable(&mut self, now: Time, job: JobId, schedulable: bool) {
        if schedulable && self.jobs.contains(&job) {
            self.schedulable.insert(job);
        } else {
            self.schedulable.remove(&job);
        }
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.set_schedulable(job, schedulable);
        }
        self.replan(now);
    }

    pub(crate) fn describe(&mut self, now: Time, job: JobId, description: Description) {
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.describe(job, description);
        }
        self.replan(now);
    }

    pub(crate) fn observe(&mut self, now: Time, sample: &UsageSample) {
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.observe(now, sample);
        }
        self.replan(now);
    }

    /// Only the adaptive policy uses usage samples, and only to compare two or more jobs.
    pub(crate) fn needs_usage_samples(&self) -> bool {
        self.adaptive.is_some() && self.jobs.len() > 1
    }

    /// Whether a decision waits for the next usage sample.
    pub(crate) fn is_in_a_hurry(&self) -> bool {
        self.adaptive.as_ref().is_some_and(Adaptive::is_in_a_hurry)
    }

    /// What the adaptive policy has chosen so far.
    pub(crate) fn stats(&self) -> Option<&AdaptiveStats> {
        self.adaptive.as_ref().map(Adaptive::stats)
    }

    /// Returns a plan if the slots have changed, or if the lease is due for renewal.
    pub(crate) fn poll(&mut self, now: Time) -> Option<Plan> {
        self.send_plan_at.filter(|&due| due <= now)?;
        self.send_plan_at = self.rotation.is_needed().then(|| now + RENEWAL);
        Some(self.rotation.plan(now + LEASE))
    }

    /// When to poll again if nothing changes.
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.send_plan_at
    }

    fn replan(&mut self, now: Time) {
        let (slots, first) = match &mut self.adaptive {
            Some(adaptive) => adaptive.decide(now, self.slice),
            None if self.policy.freezes() => {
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

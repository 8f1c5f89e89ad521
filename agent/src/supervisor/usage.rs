//! Tells the controller what jobs are doing, and what they say of themselves.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::{JobId, Time, ToController, UsageSample};
use lockstep_sys::clock::now;

use super::Supervisor;
use super::meter::with_ranks;
use crate::time_slicer::SlicerCommand;

/// An interactive job's processor time is read this many times as often, to see if it has work.
const INTERACTIVE_FACTOR: u32 = 4;

/// When to take the next census, and the next one of every job.
#[derive(Default)]
pub(super) struct Schedule {
    next: Time,
    next_full: Time,
}

impl Supervisor {
    pub(super) fn census_due(&self) -> Option<Time> {
        let wanted =
            self.usage_interval.is_some() && self.sharing.is_some() && !self.jobs.is_empty();
        wanted.then_some(self.schedule.next)
    }

    /// The engine knows the frozen times, and answers with them.
    pub(super) fn begin_census(&mut self) {
        let is_urgent = self.jobs.values().any(|job| job.description().is_interactive());
        self.schedule.next = now()
            + self.usage_interval.unwrap_or_default()
                / if is_urgent { INTERACTIVE_FACTOR } else { 1 };
        self.tell_engine(SlicerCommand::Count);
    }

    pub(super) fn finish_census(&mut self, at: Time, frozen: &BTreeMap<JobId, Duration>) {
        if self.census_due().is_none() {
            return;
        }
        let is_full = at >= self.schedule.next_full;
        let mut views = Vec::new();
        if is_full {
            let every = self.usage_interval.unwrap_or_default();
            self.schedule.next_full = at + (every - every / INTERACTIVE_FACTOR / 2);
            views = self.observer.live();
        }
        let mut jobs = BTreeMap::new();
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.exit.is_none()) {
            let is_interactive = job.description().is_interactive();
            let Some(&frozen) = frozen.get(&id).filter(|_| is_full || is_interactive) else {
                continue;
            };
            let whole = job.measure(at, frozen);
            let view = views.iter().find(|view| view.launched == Some(id) && !is_interactive);
            jobs.insert(id, view.map_or(whole, |view| with_ranks(whole, &view.totals)));
        }
        self.facts.push(ToController::UsageSample(UsageSample { at, cores: self.cores, jobs }));
    }

    /// A census at once divides what was done under the old slots from what follows.
    pub(super) fn slots_changed(&mut self) {
        self.schedule = Schedule::default();
    }

    pub(super) fn announce(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        self.tell_engine(SlicerCommand::Describe(id, job.description()));
        self.facts.push(ToController::Described(id, job.description()));
    }

    /// Reads what an MPI process's own environment says of its job.
    pub(super) fn hear(&mut self, id: JobId, pid: u32) {
        let Some(job) = self.jobs.get_mut(&id).filter(|_| self.sharing.is_some()) else { return };
        match job.hear(pid) {
            Ok(true) => self.announce(id),
            Ok(false) => {}
            Err(cause) => {
                self.facts.push(ToController::Warning(format!("job {id}: ignoring {cause}")))
            }
        }
    }
}

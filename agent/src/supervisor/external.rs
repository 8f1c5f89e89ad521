//! External jobs: those that something other than Lockstep started on this node.

use lockstep_launcher::{is_in_batch_job, world_key};
use lockstep_model::{ExternalJob, Hardware, JobId, Phase, SharingEvent};
use lockstep_observe::JobView;
use lockstep_sys::affinity;
use lockstep_sys::clock::now;
use lockstep_sys::process::Variables;

use super::job::{JobEnding, SupervisedJob};
use super::leader::Leader;
use super::state::Supervisor;
use crate::time_slicer::SlicerCommand;

impl<E: From<SharingEvent>> Supervisor<E> {
    /// Gives the external job that the observer calls `local` the controller's id. Once the job is
    /// `adopted`, its ranks get leaves and can be frozen. Idempotent.
    pub(super) fn track(&mut self, id: JobId, local: String, adopted: bool) {
        if !self.jobs.contains_key(&id) {
            self.tell_slicer(SlicerCommand::Admit(id));
            if let Some(slicing) = &mut self.slicing {
                slicing.freezer.add_external(id);
            }
            // If the job has just ended, the next heartbeat notices.
            self.observer.track(&local, Some(id));
            let leader = Leader::External { local, adopted: false };
            self.jobs.insert(id, SupervisedJob::new(leader, Default::default(), now(), now()));
        }
        if let Some(job) = self.jobs.get_mut(&id)
            && let Leader::External { adopted: was_adopted @ false, .. } = &mut job.leader
            && adopted
        {
            *was_adopted = true;
            for (pid, step) in job.steps() {
                self.follow_process(id, pid, Some(step));
            }
        }
    }

    /// Stops supervising an external job, and leaves it running.
    pub(super) fn untrack(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Leader::External { local, .. } = &job.leader
        {
            self.observer.track(local, None);
            job.ending.get_or_insert(JobEnding { at: now(), exit: None });
            self.tell_slicer(SlicerCommand::Release(id));
        }
    }

    /// Marks the external jobs whose ranks have gone as ended. Their exit status is unknown.
    pub(super) fn end_external_jobs(&mut self, has_no_ranks: impl Fn(JobId) -> bool) {
        for (&id, job) in &mut self.jobs {
            if matches!(job.leader, Leader::External { .. }) && has_no_ranks(id) {
                job.ending.get_or_insert(JobEnding { at: now(), exit: None });
            }
        }
    }
}

/// What the controller needs to know of an external job. `None` if all its ranks have finished.
pub(super) fn describe(view: &JobView, hardware: &Hardware) -> Option<ExternalJob> {
    let ranks = || view.totals.ranks.iter().filter(|rank| rank.phase != Phase::Finished);
    let first = ranks().next()?.pid;
    let variables = Variables::of(first);
    let allowed: Vec<_> = ranks().filter_map(|rank| affinity::get(rank.pid).ok()).collect();
    let is_used = |cpu: &usize| allowed.iter().any(|set| set.contains(cpu));
    let used = hardware.cores.iter().filter(|core| core.cpus.iter().any(is_used));
    Some(ExternalJob {
        key: world_key(first, |name| variables.get(name)),
        local: view.id.clone(),
        uid: view.uid,
        program: view.totals.program.clone().unwrap_or_default(),
        world_size: view.totals.world_size,
        cores: used.map(|core| core.index).collect(),
        age_s: ranks().map(|rank| rank.wall_s).fold(0.0, f64::max),
        is_batch: is_in_batch_job(first, |name| variables.get(name).is_some()),
    })
}

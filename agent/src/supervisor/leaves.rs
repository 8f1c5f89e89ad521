//! Decides which parts of a job can be frozen, and makes and removes a leaf for each part.

use lockstep_model::{JobId, SharingEvent};
use lockstep_sys::clock::now;
use lockstep_sys::process::is_ending;

use super::leader::Leader;
use super::state::{Slicing, Supervisor};
use crate::time_slicer::{FreezeUnit, ProcessStage, SlicerCommand};

impl<E: From<SharingEvent>> Supervisor<E> {
    /// Handles a process that reached `step`, or exited (`None`).
    pub(super) fn follow_process(&mut self, id: JobId, pid: u32, step: Option<ProcessStage>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // Moving a process is slow, so candidates are moved before they call `MPI_Init`. But once
        // the job has ranks, a new candidate is likely a rank's child, and stays in that rank's leaf.
        let needs_leaf = match step {
            Some(ProcessStage::Candidate) => !job.has_ranks(),
            Some(ProcessStage::Initializing | ProcessStage::Running) => true,
            Some(ProcessStage::Finished) | None => false,
        };
        let needs_leaf =
            needs_leaf && !matches!(job.leader, Leader::External { adopted: false, .. });
        job.record(now(), pid, step);
        if needs_leaf {
            // The environment may forbid freezing, so read it before a leaf makes that possible.
            self.read_environment(id, pid);
        }
        self.set_leaf(id, FreezeUnit::Rest, false);
        if needs_leaf || step.is_none() {
            self.set_leaf(id, FreezeUnit::Process(pid), needs_leaf);
        }
    }

    /// Gives each job that uses no MPI one leaf for all its processes.
    pub(super) fn find_plain_commands(&mut self) {
        if self.slicing.is_none() {
            return;
        }
        let running = self.jobs.iter_mut().filter(|(_, job)| job.ending.is_none());
        let checked: Vec<_> = running.map(|(&id, job)| (id, job.is_plain(now()))).collect();
        for (id, is_plain) in checked {
            self.set_leaf(id, FreezeUnit::Rest, is_plain);
        }
    }

    /// Removes the cgroup of a leaf that the time slicer has closed, unless the part has been
    /// given a new leaf since.
    pub(super) fn remove_leaf_cgroup(&mut self, id: JobId, part: FreezeUnit) {
        if let (Some(job), Some(Slicing { freezer, .. })) = (self.jobs.get(&id), &mut self.slicing)
            && !job.parts.contains(&part)
        {
            match part {
                FreezeUnit::Rest => freezer.remove_whole(job.leader.id()),
                FreezeUnit::Process(pid) => freezer.remove_rank(id, pid),
            }
        }
    }

    /// Updates a job's description from the environment of one of its MPI processes.
    fn read_environment(&mut self, id: JobId, pid: u32) {
        let Some(job) = self.jobs.get_mut(&id).filter(|_| self.slicing.is_some()) else { return };
        match job.read_environment(pid) {
            Ok(true) => self.publish_description(id),
            Ok(false) => {}
            Err(cause) => self.emit(SharingEvent::Warning(format!("job {id}: ignoring {cause}"))),
        }
    }

    /// Gives the time slicer a leaf for `part`, or takes the leaf back. Idempotent.
    fn set_leaf(&mut self, id: JobId, part: FreezeUnit, wanted: bool) {
        let (Some(job), Some(Slicing { slicer, freezer })) =
            (self.jobs.get_mut(&id), &mut self.slicing)
        else {
            return;
        };
        if !wanted && job.parts.remove(&part) {
            slicer.commands.send(SlicerCommand::RemoveLeaf(id, part));
        } else if wanted && job.parts.insert(part) {
            let (pid, leaf) = match (part, job.leader.id()) {
                (FreezeUnit::Rest, Some(leader)) => (leader, freezer.add_whole(id, leader)),
                (FreezeUnit::Rest, None) => return,
                (FreezeUnit::Process(pid), _) => (pid, freezer.add_rank(id, pid)),
            };
            match leaf {
                Ok(leaf) => slicer.commands.send(SlicerCommand::AddLeaf(id, part, leaf)),
                Err(_) if is_ending(pid) => {}
                Err(cause) => self.warn_cannot_freeze(id, format_args!("process {pid}: {cause}")),
            }
        }
    }
}

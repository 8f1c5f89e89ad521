//! Decides which parts of a job can be frozen, and makes and removes a leaf for each.

use lockstep_model::JobId;
use lockstep_sys::clock::now;

use super::job::Leader;
use super::{Sharing, Supervisor, runs_freely};
use crate::time_slicer::{Part, SlicerCommand, Step};

impl Supervisor {
    pub(super) fn follow_process(&mut self, id: JobId, pid: u32, step: Option<Step>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // Moving is slow, so it is done early; but a rank's child is best left with the rank.
        let needs_leaf = match step {
            Some(Step::Candidate) => !job.has_ranks(),
            Some(Step::Initializing | Step::Running) => true,
            Some(Step::Finished) | None => false,
        };
        let needs_leaf = needs_leaf && !matches!(job.leader, Leader::Found { adopted: false, .. });
        job.record(now(), pid, step);
        if needs_leaf {
            // Before the leaf, without which nothing is frozen.
            self.hear(id, pid);
        }
        self.set_leaf(id, Part::Rest, false);
        if needs_leaf || step.is_none() {
            self.set_leaf(id, Part::Process(pid), needs_leaf);
        }
    }

    pub(super) fn find_plain_commands(&mut self) {
        if self.sharing.is_some() {
            let running = self.jobs.iter_mut().filter(|(_, job)| job.exit.is_none());
            let verdicts: Vec<_> = running.map(|(&id, job)| (id, job.is_plain(now()))).collect();
            verdicts.into_iter().for_each(|(id, plain)| self.set_leaf(id, Part::Rest, plain));
        }
    }

    /// Gives the engine a leaf for `part`, or asks for it back. It is safe to repeat.
    fn set_leaf(&mut self, id: JobId, part: Part, wanted: bool) {
        let (Some(job), Some(Sharing { engine, freezer, .. })) =
            (self.jobs.get_mut(&id), &mut self.sharing)
        else {
            return;
        };
        if !wanted && job.parts.remove(&part) {
            engine.orders.send(SlicerCommand::RemoveLeaf(id, part));
        } else if wanted && job.parts.insert(part) {
            let (pid, leaf) = match (part, job.leader.id()) {
                (Part::Rest, Some(leader)) => (leader, freezer.add_whole(id, leader)),
                (Part::Rest, None) => return,
                (Part::Process(pid), _) => (pid, freezer.add_rank(id, pid)),
            };
            match leaf {
                Ok(leaf) => engine.orders.send(SlicerCommand::AddLeaf(id, part, leaf)),
                Err(_) if lockstep_sys::process::is_ending(pid) => {}
                Err(cause) => self.facts.push(runs_freely(id, &format!("process {pid}: {cause}"))),
            }
        }
    }

    /// Removes what backed a leaf, unless the part has been given a new one since.
    pub(super) fn clear_away(&mut self, id: JobId, part: Part) {
        if let (Some(job), Some(Sharing { freezer, .. })) = (self.jobs.get(&id), &mut self.sharing)
            && !job.parts.contains(&part)
        {
            match part {
                Part::Rest => freezer.remove_whole(job.leader.id()),
                Part::Process(pid) => freezer.remove_rank(id, pid),
            }
        }
    }
}

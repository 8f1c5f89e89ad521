//! The news of each second, and jobs that something else started.

use lockstep_model::{
    Exit, ExternalJob, Hardware, Heartbeat, JobId, Phase, Progress, ToController,
};
use lockstep_observe::{JobView, batch_system_of};
use lockstep_sys::clock::now;
use lockstep_sys::process::{Variables, pid};
use nix::sched::sched_getaffinity;
use procfs::process::Process;

use super::Supervisor;
use super::job::{Launched, Leader};
use crate::time_slicer::SlicerCommand;

/// How far above a rank its launcher's daemon is looked for.
const MAX_WRAPPERS: usize = 8;

impl Supervisor {
    pub(super) fn beat(&mut self) {
        let Some(node) = &mut self.node else { return };
        let totals = self.totals.borrow().clone();
        let mut beat =
            Heartbeat { switches: totals.switches_since(&node.reported), ..Heartbeat::default() };
        node.reported = totals;
        let views = self.observer.live();
        for view in &views {
            match view.launched {
                Some(job) => _ = beat.jobs.insert(job, Progress::of(&view.totals)),
                None => beat.found.extend(sighting(view, &node.hardware)),
            }
        }
        let is_over = |id: &JobId, job: &Launched| {
            matches!(job.leader, Leader::Found { .. }) && !beat.jobs.contains_key(id)
        };
        for (_, job) in self.jobs.iter_mut().filter(|(id, job)| is_over(id, job)) {
            // Only what started it knows its exit, and the controller does not take this for one.
            job.exit.get_or_insert((Exit::Code(0), now()));
        }
        self.facts.push(ToController::Heartbeat(beat));
    }

    pub(super) fn track(&mut self, id: JobId, local: String, adopted: bool) {
        if !self.jobs.contains_key(&id) && !self.concluded.contains_key(&id) {
            self.tell_engine(SlicerCommand::Admit(id));
            self.sharing.iter_mut().for_each(|sharing| sharing.freezer.add_external(id));
            // If it has just ended, the next beat sees that.
            self.observer.track(&local, Some(id));
            let leader = Leader::Found { local, adopted: false };
            self.jobs.insert(id, Launched::new(leader, Default::default(), now(), now()));
        }
        if let Some(job) = self.jobs.get_mut(&id)
            && let Leader::Found { adopted: was @ false, .. } = &mut job.leader
            && adopted
        {
            *was = true;
            for (pid, step) in job.steps() {
                self.follow_process(id, pid, Some(step));
            }
        }
    }

    /// Lets go of a found job that still runs.
    pub(super) fn untrack(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Leader::Found { local, .. } = &job.leader
        {
            self.observer.track(local, None);
            job.exit.get_or_insert((Exit::Code(0), now()));
            self.tell_engine(SlicerCommand::Release(id));
        }
    }
}

fn sighting(view: &JobView, hardware: &Hardware) -> Option<ExternalJob> {
    let ranks = || view.totals.ranks.iter().filter(|rank| rank.phase != Phase::Finished);
    let first = ranks().next()?.pid;
    let variables = Variables::of(first);
    let allowed: Vec<_> =
        ranks().filter_map(|rank| sched_getaffinity(pid(rank.pid)).ok()).collect();
    let is_used = |cpu: &usize| allowed.iter().any(|set| set.is_set(*cpu) == Ok(true));
    let used = hardware.cores.iter().filter(|core| core.cpus.iter().any(is_used));
    Some(ExternalJob {
        key: world_key(first, &variables),
        local: view.id.clone(),
        uid: view.uid,
        program: view.totals.program.clone().unwrap_or_default(),
        world_size: view.totals.world_size,
        cores: used.map(|core| core.index).collect(),
        age_s: ranks().map(|rank| rank.wall_s).fold(0.0, f64::max),
        is_batch: batch_system_of(first).is_some()
            || ["SLURM_JOB_ID", "PBS_JOBID", "FLUX_JOB_ID"]
                .iter()
                .any(|it| variables.get(it).is_some()),
    })
}

/// What the ranks of one launch have in common on every node, hashed, since it can be a secret.
fn world_key(rank: u32, variables: &Variables) -> Option<String> {
    let pair = |first, second| {
        Some(variables.get(first)? + "/" + &variables.get(second).unwrap_or_default())
    };
    let key = hydra_port(rank)
        .or_else(|| pair("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"))
        .or_else(|| variables.get("PMI_JOBID"))?;
    Some(format!(
        "{:016x}",
        key.bytes().fold(FNV_BASIS, |sum, byte| (sum ^ u64::from(byte)).wrapping_mul(FNV_PRIME))
    ))
}

/// FNV-1a, since every release must hash alike.
const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// Hydra gives its ranks no job id, but tells each proxy where `mpiexec` listens.
fn hydra_port(rank: u32) -> Option<String> {
    let parent = |child: &Process| Process::new(child.stat().ok()?.ppid).ok();
    let rank = Process::new(rank.cast_signed()).ok()?;
    std::iter::successors(parent(&rank), parent).take(MAX_WRAPPERS).find_map(|process| {
        let line = std::fs::read(format!("/proc/{}/cmdline", process.pid)).ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split('\0');
        words.next().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        words.skip_while(|&word| word != "--control-port").nth(1).map(String::from)
    })
}

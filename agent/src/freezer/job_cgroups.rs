//! Makes the cgroups of jobs and ranks, and moves processes into them.
//!
//! These steps are slow. Their result is a [`Leaf`], which freezes and thaws in one system call.
//!
//! ```text
//! AGENT CGROUP/lockstep-PID/job-N/launch     the command, its launchers and their daemons
//!                                /rank-PID   one MPI process and its children
//! AGENT CGROUP/lockstep-PID-job-N-TOKEN/     the same for a managed job, which outlives the agent
//! RANK CGROUP/lockstep-PID-rank-PID          one rank of an adopted job
//! ```
//!
//! A batch system's processes are never moved, and are stopped by signals.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use lockstep_launcher::batch_system_of;
use lockstep_model::{FreezerKind, JobId};

use super::choice::{FreezerChoice, cgroup_version};
use super::freeze::Leaf;
use super::last_thaw::LastThaw;
use crate::cgroup;
use crate::cgroup::{Cgroup, CgroupVersion, thaw_children};
use crate::guardian::{Guardian, ThawTarget};
use crate::spawn::ChildPlacement;

/// Why jobs cannot be frozen.
#[derive(Debug, thiserror::Error)]
pub enum FreezerError {
    /// The guardian could not be started, and nothing is frozen without one.
    #[error("cannot start the guardian, which thaws jobs if Lockstep dies: {0}")]
    Guardian(io::Error),
    /// The freezer does not work here.
    #[error(
        "the {} freezer cannot be used: {cause}; `lockstep doctor` lists the freezers that work",
        kind.name()
    )]
    Unusable {
        /// The freezer that was tried.
        kind: FreezerKind,
        /// What went wrong.
        cause: io::Error,
    },
}

/// Where a job's leaves are, if not under the agent's root cgroup.
enum JobCgroups {
    Managed(CgroupVersion, Cgroup),
    /// An adopted job's leaves, by pid. Each is a child of the cgroup that its rank was in.
    Adopted(BTreeMap<u32, Cgroup>),
}

/// A working freezer and its guardian. Dropping it removes its cgroups.
pub(crate) struct Freezer {
    kind: FreezerKind,
    /// The cgroup under which jobs' cgroups are created. `None` when signals do the freezing.
    root: Option<(CgroupVersion, Cgroup)>,
    job_cgroups: BTreeMap<JobId, JobCgroups>,
    /// The ranks that are stopped by signals. The guardian has been told of each.
    signalled: BTreeMap<(JobId, u32), Option<LastThaw>>,
    guardian: Guardian,
    fallback_reason: Option<String>,
}

impl Freezer {
    pub(crate) fn open(choice: FreezerChoice) -> Result<Self, FreezerError> {
        let guardian = Guardian::spawn().map_err(FreezerError::Guardian)?;
        let open = |kind: FreezerKind| match cgroup_version(kind) {
            Some(version) => make_root(version, &guardian).map(|root| Some((version, root))),
            None => Leaf::process(std::process::id()).map(|_| None),
        };
        let mut refusals = Vec::new();
        let kind_and_root = match choice {
            FreezerChoice::Only(kind) => (kind, open(kind)),
            FreezerChoice::Auto => [FreezerKind::V2, FreezerKind::V1]
                .into_iter()
                .find_map(|kind| match open(kind) {
                    Ok(root) => Some((kind, Ok(root))),
                    Err(cause) => {
                        refusals.push(format!("{}: {cause}", kind.name()));
                        None
                    }
                })
                .unwrap_or_else(|| (FreezerKind::Signal, open(FreezerKind::Signal))),
        };
        let (kind, root) = kind_and_root;
        let root = root.map_err(|cause| FreezerError::Unusable { kind, cause })?;
        let fallback_reason = (root.is_none() && !refusals.is_empty()).then(|| refusals.join("; "));
        let (job_cgroups, signalled) = Default::default();
        Ok(Self { kind, root, job_cgroups, signalled, guardian, fallback_reason })
    }

    pub(crate) fn kind(&self) -> FreezerKind {
        self.kind
    }

    /// Why no cgroup could be used, if [`FreezerChoice::Auto`] ended up with signals.
    pub(crate) fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    pub(crate) fn guardian(&self) -> &Guardian {
        &self.guardian
    }

    /// Creates a job's cgroups, and returns where its first process must be put.
    pub(crate) fn add_child(&self, job: JobId) -> io::Result<ChildPlacement> {
        let Some((_, job)) = self.job(job) else { return Ok(ChildPlacement::OwnSession) };
        let launch = job.child(LAUNCH);
        job.create()?;
        launch.create()?;
        launch.open("cgroup.procs").map(ChildPlacement::Cgroup)
    }

    /// Adds a managed job. Its keeper has created its cgroup, if it has one.
    pub(crate) fn add_managed(
        &mut self,
        job: JobId,
        place: Option<(CgroupVersion, Cgroup)>,
    ) -> io::Result<()> {
        let Some((version, cgroup)) = place else { return Ok(()) };
        // An earlier agent may have died together with its guardian, and left the job frozen.
        thaw_children(version, cgroup.dir());
        self.guardian.watch(ThawTarget::Managed(version, cgroup.clone()))?;
        self.job_cgroups.insert(job, JobCgroups::Managed(version, cgroup));
        Ok(())
    }

    /// Adds an external job. Each rank's leaf will be created under the cgroup that the rank is in.
    pub(crate) fn add_external(&mut self, job: JobId) {
        if self.root.is_some() {
            self.job_cgroups.insert(job, JobCgroups::Adopted(BTreeMap::new()));
        }
    }

    /// Gives an MPI process a leaf of its own.
    pub(crate) fn add_rank(&mut self, job: JobId, pid: u32) -> io::Result<Leaf> {
        if batch_system_of(pid).is_some() {
            return self.add_signalled(job, pid);
        }
        if let (Some(JobCgroups::Adopted(leaves)), &Some((version, _))) =
            (self.job_cgroups.get_mut(&job), &self.root)
        {
            let name = format!("lockstep-{}-{}", std::process::id(), rank_name(pid));
            let rank = Cgroup::of(version.hierarchy(), pid)?.child(&name);
            self.guardian.watch(ThawTarget::Adopted(version, rank.clone()))?;
            let rank = leaves.entry(pid).or_insert(rank);
            rank.create()?;
            rank.admit(pid)?;
            return Leaf::cgroup(version, rank);
        }
        let Some((version, job)) = self.job(job) else { return self.add_signalled(job, pid) };
        // Whatever moved the process, such as a container runtime, relies on it staying there.
        if !job.holds(version.hierarchy(), pid)? {
            return Err(io::Error::other(
                "another program has moved the process out of the job's cgroup",
            ));
        }
        let rank = job.child(&rank_name(pid));
        rank.create()?;
        rank.admit(pid)?;
        Leaf::cgroup(version, &rank)
    }

    fn add_signalled(&mut self, job: JobId, pid: u32) -> io::Result<Leaf> {
        let leaf = Leaf::process(pid)?;
        let last_thaw = batch_system_of(pid).map(|_| LastThaw::new(pid)).transpose()?;
        self.guardian.watch(ThawTarget::Process(pid))?;
        self.signalled.insert((job, pid), last_thaw);
        Ok(leaf)
    }

    /// Undoes [`add_rank`](Self::add_rank). Children that outlive the rank stay in the job.
    pub(crate) fn remove_rank(&mut self, job: JobId, pid: u32) {
        if self.signalled.remove(&(job, pid)).is_some() {
            // If this fails, the process at worst gets a needless `SIGCONT`.
            let _ = self.guardian.forget(ThawTarget::Process(pid));
        } else if let Some(JobCgroups::Adopted(leaves)) = self.job_cgroups.get_mut(&job) {
            if let Some(leaf) = leaves.remove(&pid) {
                self.remove_adopted_leaf(leaf);
            }
        } else if let Some((_, job)) = self.job(job) {
            // A cgroup that is still busy is removed later, with the job's.
            let _ = job.child(&rank_name(pid)).dissolve_into(&job.child(LAUNCH));
        }
    }

    /// Moves an adopted rank back to its own cgroup and removes its leaf. A leaf that is still busy
    /// is left to the guardian.
    fn remove_adopted_leaf(&self, leaf: Cgroup) {
        if let (Some(version), Ok(())) =
            (cgroup_version(self.kind), leaf.dissolve_into(&leaf.parent()))
        {
            let _ = self.guardian.forget(ThawTarget::Adopted(version, leaf));
        }
    }

    /// The leaf for all of a command but its MPI processes. `leader` must not have been reaped.
    pub(crate) fn add_whole(&self, job: JobId, leader: u32) -> io::Result<Leaf> {
        let is_managed = self.job_cgroups.contains_key(&job);
        let Some((version, job)) = self.job(job) else {
            self.guardian.watch(ThawTarget::Group(leader))?;
            return Leaf::group(leader);
        };
        if !is_managed && !job.holds(version.hierarchy(), leader)? {
            return Err(io::Error::other("the command's first process is not in the job's cgroup"));
        }
        Leaf::cgroup(version, &job.child(LAUNCH))
    }

    /// Undoes [`add_whole`](Self::add_whole), once the leaf is thawed.
    pub(crate) fn remove_whole(&self, leader: Option<u32>) {
        if let (None, Some(leader)) = (&self.root, leader) {
            // If this fails, the group at worst gets a needless `SIGCONT`.
            let _ = self.guardian.forget(ThawTarget::Group(leader));
        }
    }

    /// Removes a job's cgroups. Processes that the job left running move to the cgroup that the
    /// agent started in.
    pub(crate) fn remove_job(&mut self, job: JobId) {
        for ((_, pid), _) in self.signalled.extract_if((job, 0)..=(job, u32::MAX), |_, _| true) {
            let _ = self.guardian.forget(ThawTarget::Process(pid));
        }
        match (self.job_cgroups.remove(&job), &self.root, self.job(job)) {
            (Some(JobCgroups::Managed(version, job)), ..) => {
                let _ = self.guardian.forget(ThawTarget::Managed(version, job));
            }
            (Some(JobCgroups::Adopted(leaves)), ..) => {
                for leaf in leaves.into_values() {
                    self.remove_adopted_leaf(leaf);
                }
            }
            // The guardian removes cgroups that are still busy.
            (None, Some((_, root)), Some((_, job))) => {
                let _ = job.dissolve_into(&root.parent());
            }
            (None, ..) => {}
        }
    }

    fn job(&self, job: JobId) -> Option<(CgroupVersion, Cgroup)> {
        if let Some(JobCgroups::Managed(version, cgroup)) = self.job_cgroups.get(&job) {
            return Some((*version, cgroup.clone()));
        }
        self.root.as_ref().map(|(version, root)| (*version, root.child(&format!("job-{job}"))))
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        if let Some((_, root)) = &self.root {
            // The guardian removes cgroups that are still busy.
            let _ = cgroup::remove_tree(root.dir());
        }
    }
}

pub(crate) const LAUNCH: &str = "launch";

fn rank_name(pid: u32) -> String {
    format!("rank-{pid}")
}

/// Creates the root cgroup. The guardian is told of it first, so that it is removed whenever the
/// agent dies.
fn make_root(version: CgroupVersion, guardian: &Guardian) -> io::Result<Cgroup> {
    let own = Cgroup::own(version.hierarchy())?;
    let root = own.unused_child();
    let target = || ThawTarget::Tree(version, PathBuf::from(root.dir()));
    guardian.watch(target())?;
    // Moving a process needs write access to `cgroup.procs` of the common ancestor, so test that
    // too.
    let made = own
        .open("cgroup.procs")
        .and_then(|_| root.create())
        .and_then(|()| Leaf::cgroup(version, &root));
    match made {
        Ok(_) => Ok(root),
        Err(cause) => {
            let _ = std::fs::remove_dir(root.dir());
            guardian.forget(target())?;
            Err(cause)
        }
    }
}

//! Groups processes into jobs, and keeps the totals of the processes that have exited.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use lockstep_model::{
    JobId, JobTotals, Lending, PartName, RankTotals, Route, Threading, Unobserved,
};

use crate::discover::{NO_CALLS, ProcessIdentity, ProcessOrigin, UniquePid, WorldKey};

/// An external job ends once it has had no process for this long.
const LINGER_NS: u64 = 500_000_000;
/// The most ended jobs that are buffered until the next snapshot reports them.
const MAX_ENDED: usize = 1024;
/// How many ended jobs are kept for `Observer::recently_ended`.
const MAX_RECENT: usize = 256;
/// The most ranks, and the most unobserved processes, that one job remembers. It also limits the
/// recent jobs together, and four times as many limit the jobs that wait for a snapshot.
const MAX_REMEMBERED: usize = 16_384;

/// A job in an [`ObserverSnapshot`](crate::ObserverSnapshot).
#[derive(Clone, Debug)]
pub struct JobView {
    /// The job's name. No other job gets it while the observer remembers this one.
    pub id: String,
    /// Set if the observer's caller launched the job, or [tracks](crate::Observer::track) it.
    pub launched: Option<JobId>,
    /// Present if the job is a launch in a Slurm job, and not the caller's own.
    pub part: Option<PartName>,
    /// The user that owns the job's processes.
    pub uid: u32,
    /// Whether all the job's processes have exited. With [`Scope::Node`](crate::Scope::Node), each
    /// job appears in exactly one snapshot with this set.
    pub ended: bool,
    /// The job's figures so far.
    pub totals: JobTotals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum JobKey {
    Launched(JobId),
    /// A job that someone else launched, known by its user and its launcher's process.
    External(u32, UniquePid),
}

/// What a process adds to its job's totals.
#[expect(clippy::large_enum_variant, reason = "nearly every one is a rank")]
pub(crate) enum Contribution {
    /// With the name and the version of its MPI library, if they are known.
    Rank(Route, Option<String>, RankTotals),
    Unobserved(Unobserved),
    /// The process has not called MPI.
    Nothing,
}

struct JobAccount {
    id: String,
    /// The id by which the observer's caller knows the job, if it launched or tracks it.
    launched: Option<JobId>,
    part: Option<PartName>,
    uid: u32,
    worlds: Vec<WorldKey>,
    /// The totals of the processes that have exited.
    totals: JobTotals,
    processes: usize,
    emptied_at: u64,
}

/// What is known of a running job apart from its live processes.
pub(crate) struct RunningJob<'a> {
    pub id: &'a str,
    pub host: &'a str,
    pub worlds: &'a [WorldKey],
    pub ended: &'a [RankTotals],
}

#[derive(Default)]
pub(crate) struct JobAccounts {
    host: String,
    live: BTreeMap<JobKey, JobAccount>,
    ended: VecDeque<JobView>,
    recent: VecDeque<JobView>,
    /// The ids of ended jobs, which later jobs must not reuse. The newest is last.
    recent_ids: VecDeque<String>,
    pub forgotten: u64,
}

impl JobAccounts {
    pub fn new(host: String) -> Self {
        Self { host, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// `random` and the Unix time `now` name the job's part, if it is a new one in a Slurm job.
    pub fn join(
        &mut self,
        origin: ProcessOrigin,
        identity: &ProcessIdentity,
        random: u64,
        now: f64,
    ) -> JobKey {
        let key = match origin {
            ProcessOrigin::Launched(job) => JobKey::Launched(job),
            ProcessOrigin::External => JobKey::External(identity.uid, identity.launcher),
        };
        let id = match key {
            _ if self.live.contains_key(&key) => String::new(),
            JobKey::Launched(job) => self.unused_id(&job.to_string()),
            JobKey::External(..) => self.unused_id(&identity.job_name),
        };
        let job = self.live.entry(key).or_insert_with(|| JobAccount {
            id,
            launched: if let JobKey::Launched(job) = key { Some(job) } else { None },
            part: identity.slurm_job.filter(|_| origin == ProcessOrigin::External).map(|job| {
                PartName {
                    id: random >> 1,
                    job,
                    uid: identity.uid,
                    started_at: now,
                    run: identity.run.clone(),
                }
            }),
            uid: identity.uid,
            worlds: Vec::new(),
            totals: JobTotals::default(),
            processes: 0,
            emptied_at: 0,
        });
        job.processes += 1;
        key
    }

    /// `name`, or else `name+2` and so on. Names repeat, since a batch script can launch many times
    /// and any user can put a batch id in the environment.
    fn unused_id(&self, name: &str) -> String {
        let all = self.recent_ids.iter().chain(self.live.values().map(|job| &job.id));
        let taken: HashSet<&String> = all.filter(|id| id.starts_with(name)).collect();
        let mut ids = std::iter::once(name.to_owned()).chain((2..).map(|n| format!("{name}+{n}")));
        ids.find(|id| !taken.contains(id)).unwrap_or_default()
    }

    pub fn leave(
        &mut self,
        key: JobKey,
        identity: &ProcessIdentity,
        contribution: Contribution,
        now: u64,
    ) {
        let Some(job) = self.live.get_mut(&key) else { return };
        job.processes -= 1;
        job.emptied_at = now;
        if job.totals.ranks.len().max(job.totals.unobserved.len()) < MAX_REMEMBERED {
            add(&mut job.totals, &mut job.worlds, &self.host, identity, contribution);
            share_timelines(&mut job.totals.ranks);
        } else {
            self.forgotten += 1;
        }
    }

    /// Keeps a job from ending until [`release`](Self::release), as if it had one more process.
    pub fn hold(&mut self, key: JobKey) {
        self.live.entry(key).and_modify(|job| job.processes += 1);
    }

    /// Ends a [`hold`](Self::hold), and applies `amend` to each rank that has exited.
    pub fn release(&mut self, key: JobKey, now: u64, amend: impl Fn(&mut RankTotals)) {
        let Some(job) = self.live.get_mut(&key) else { return };
        job.processes = job.processes.saturating_sub(1);
        job.emptied_at = now;
        for rank in &mut job.totals.ranks {
            amend(rank);
        }
    }

    pub fn charge(&mut self, key: JobKey, cpu_s: f64) {
        if let Some(job) = self.live.get_mut(&key) {
            job.totals.agent_cpu_s += cpu_s;
        }
    }

    /// Adds to the bill of the running job called `id`.
    pub fn bill(&mut self, id: &str, more: Lending) {
        if let Some(job) = self.live.values_mut().find(|job| job.id == id) {
            job.totals.lending = Some(job.totals.lending.unwrap_or_default() + more);
        }
    }

    /// Ends the external jobs that have had no process for [`LINGER_NS`].
    pub fn expire(&mut self, now: u64) {
        let is_over = |key: &JobKey, job: &mut JobAccount| {
            matches!(key, JobKey::External(..))
                && job.processes == 0
                && now - job.emptied_at >= LINGER_NS
        };
        let over: Vec<JobAccount> = self.live.extract_if(.., is_over).map(|(_, job)| job).collect();
        for job in &over {
            self.remember(job);
        }
    }

    fn remember(&mut self, job: &JobAccount) {
        if let Some(view) = view(job, job.totals.clone(), true) {
            self.recent.push_back(view.clone());
            self.ended.push_back(view);
            self.recent_ids.push_back(job.id.clone());
        }
        trim(&mut self.recent, MAX_RECENT, MAX_REMEMBERED);
        self.forgotten += trim(&mut self.ended, MAX_ENDED, 4 * MAX_REMEMBERED) as u64;
        self.recent_ids.drain(..self.recent_ids.len().saturating_sub(4 * MAX_ENDED));
    }

    /// Gives the running job called `id` the caller's id for it, or takes that away.
    pub fn track(&mut self, id: &str, launched: Option<JobId>) -> Option<JobKey> {
        let (&key, job) = self.live.iter_mut().find(|(_, job)| job.id == id)?;
        job.launched = launched;
        Some(key)
    }

    pub fn launched(&self, key: JobKey) -> Option<JobId> {
        self.live.get(&key)?.launched
    }

    pub fn record(&self, key: JobKey) -> Option<RunningJob<'_>> {
        let JobAccount { id, worlds, totals, .. } = self.live.get(&key)?;
        Some(RunningJob { id, host: &self.host, worlds, ended: &totals.ranks })
    }

    /// The jobs that have ended since the last call.
    pub fn take_ended(&mut self) -> impl Iterator<Item = JobView> {
        self.ended.drain(..)
    }

    /// The last jobs that ended, oldest first.
    pub fn recent(&self) -> Vec<JobView> {
        self.recent.iter().cloned().collect()
    }

    /// Every running job, given what each of its live processes adds.
    pub fn views<'a>(
        &mut self,
        processes: impl Iterator<Item = (JobKey, &'a ProcessIdentity, Contribution)>,
    ) -> Vec<JobView> {
        let mut totals: BTreeMap<JobKey, JobTotals> =
            self.live.iter().map(|(&key, job)| (key, job.totals.clone())).collect();
        for (key, identity, contribution) in processes {
            if let (Some(totals), Some(job)) = (totals.get_mut(&key), self.live.get_mut(&key)) {
                add(totals, &mut job.worlds, &self.host, identity, contribution);
            }
        }
        totals.into_iter().filter_map(|(key, it)| view(&self.live[&key], it, false)).collect()
    }

    /// The totals of a launched or tracked job whose processes have all left.
    pub fn finish(&mut self, id: JobId, is_remembered: bool) -> JobTotals {
        let Some(job) = self.live.remove(&JobKey::Launched(id)) else {
            let tracked = self.recent.iter().rfind(|view| view.launched == Some(id));
            return tracked.map(|view| view.totals.clone()).unwrap_or_default();
        };
        if is_remembered {
            self.remember(&JobAccount { launched: None, totals: job.totals.clone(), ..job });
        }
        sorted(job.totals)
    }
}

/// Drops the oldest jobs until the rest fit both limits, but always keeps the newest. Returns how
/// many were dropped.
fn trim(jobs: &mut VecDeque<JobView>, max_jobs: usize, max_processes: usize) -> usize {
    let mut processes = 0;
    let fitting = jobs.iter().rev().take(max_jobs).take_while(|job| {
        processes += job.totals.ranks.len() + job.totals.unobserved.len();
        processes <= max_processes
    });
    let excess = jobs.len().saturating_sub(fitting.count().max(1));
    jobs.drain(..excess).count()
}

fn add(
    totals: &mut JobTotals,
    worlds: &mut Vec<WorldKey>,
    host: &str,
    identity: &ProcessIdentity,
    contribution: Contribution,
) {
    match contribution {
        Contribution::Nothing => return,
        Contribution::Unobserved(process) => totals.unobserved.push(process),
        Contribution::Rank(route, mpi_version, rank) => {
            totals.mpi_version = totals.mpi_version.take().or(mpi_version);
            totals.route.get_or_insert(route);
            let world = identity.world_index(worlds);
            totals.world_names.resize_with(worlds.len(), Default::default);
            totals.world_names[world as usize].clone_from(&identity.world_name);
            totals.ranks.push(RankTotals {
                rank: identity.rank.unwrap_or(0),
                world,
                host: host.to_owned(),
                program: Some(identity.program.clone()),
                spawned: identity.is_spawned,
                threading: rank
                    .threading
                    .map(|it| Threading { host_cpus: identity.launcher_cpus, ..it }),
                ..rank
            });
        }
    }
    totals.world_size = totals.world_size.max(identity.world_size);
    totals.program.get_or_insert_with(|| identity.program.clone());
}

/// Limits the memory of a job's timelines. A script can start any number of worlds, so each time
/// the number of ranks doubles, all earlier timelines are shrunk too.
fn share_timelines(ranks: &mut [RankTotals]) {
    let count = ranks.len();
    let changed = if count.is_power_of_two() { count } else { 1 };
    let timelines = ranks.iter_mut().rev().take(changed).filter_map(|rank| rank.timeline.as_mut());
    for timeline in timelines {
        Arc::make_mut(timeline).share_with(count);
    }
}

fn sorted(mut totals: JobTotals) -> JobTotals {
    // If the job has real ranks, a process that made no call was only a wrapper or a helper.
    totals.unobserved.retain(|process| process.cause != NO_CALLS || totals.ranks.is_empty());
    totals.ranks.sort_by_key(|rank| (rank.world, rank.rank));
    totals
}

fn view(job: &JobAccount, totals: JobTotals, ended: bool) -> Option<JobView> {
    let has_processes = !totals.ranks.is_empty() || !totals.unobserved.is_empty();
    has_processes.then(|| JobView {
        id: job.id.clone(),
        launched: job.launched,
        part: job.part.clone(),
        uid: job.uid,
        ended,
        totals: sorted(totals),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(uid: u32, launcher: u32) -> ProcessIdentity {
        let launcher = UniquePid { pid: launcher, started: 1 };
        ProcessIdentity {
            uid,
            program: "a".into(),
            rank: Some(0),
            world_size: None,
            launcher,
            namespace: None,
            world_name: Default::default(),
            slurm_job: None,
            run: None,
            is_spawned: false,
            launcher_cpus: 0,
            job_name: "7.0".into(),
            suspension_flag: None,
        }
    }

    fn rank() -> Contribution {
        Contribution::Rank(Route::Ebpf, None, RankTotals::default())
    }

    #[test]
    fn an_ended_job_is_seen_once_and_its_name_is_not_reused() {
        let mut jobs = JobAccounts::new("n1".into());
        let mut names = Vec::new();
        for identity in [identity(1000, 5), identity(1001, 6)] {
            let key = jobs.join(ProcessOrigin::External, &identity, 0, 0.0);
            jobs.leave(key, &identity, rank(), 0);
            jobs.expire(LINGER_NS);
            names.extend(jobs.take_ended().map(|job| (job.id, job.ended)));
        }
        assert_eq!(names, [("7.0".into(), true), ("7.0+2".into(), true)]);
    }

    #[test]
    fn ended_jobs_are_kept_by_their_size_as_well_as_their_number() {
        let mut jobs = JobAccounts::new("n1".into());
        let mut kept_after = |launches: u32, ranks: usize| {
            for identity in (0..launches).map(|launcher| identity(1000, launcher)) {
                for _ in 0..ranks {
                    let key = jobs.join(ProcessOrigin::External, &identity, 0, 0.0);
                    jobs.leave(key, &identity, rank(), 0);
                }
                jobs.expire(LINGER_NS);
            }
            jobs.recent().len()
        };
        assert_eq!(kept_after(300, 2), MAX_RECENT);
        assert_eq!(kept_after(5, MAX_REMEMBERED / 4), 4);
        assert!(jobs.is_empty());
    }

    #[test]
    fn each_launcher_in_a_launched_job_is_a_world() {
        let mut jobs = JobAccounts::new("n1".into());
        for identity in [identity(0, 5), identity(0, 6), identity(0, 5)] {
            let key = jobs.join(ProcessOrigin::Launched(JobId(1)), &identity, 0, 0.0);
            jobs.leave(key, &identity, rank(), 0);
        }
        let worlds: Vec<u32> =
            jobs.finish(JobId(1), false).ranks.iter().map(|rank| rank.world).collect();
        assert_eq!(worlds, [0, 0, 1]);
    }
}

//! One job as the supervisor sees it: its processes, and how to signal and end them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lockstep_launcher::is_launcher_name;
use lockstep_model::{Description, Exit, JobUsage, StopWith, Time};
use lockstep_observe::{RankClock, RankStage};
use lockstep_sys::process::{Pidfd, Variables, catches, family, pid};
use nix::sys::signal::Signal;
use nix::unistd::{getpgid, getpgrp};

use super::leader::Leader;
use super::meter::UsageMeter;
use super::progress::{ProgressMeter, SteadyCalls};
use super::rank_search::RankSearch;
use crate::keeper::KeeperOrder;
use crate::time_slicer::{FreezeUnit, MPI_INIT_GRACE, ProcessStage};

/// How long the job's report waits for ranks that outlive its command.
const LINGER: Duration = Duration::from_secs(2);

/// When a job's command ended, and how.
#[derive(Clone, Copy)]
pub(super) struct JobEnding {
    pub(super) at: Time,
    /// `None` for an external job, and for a managed job whose keeper was killed.
    pub(super) exit: Option<Exit>,
}

pub(super) struct SupervisedJob {
    pub(super) leader: Leader,
    /// Whether the job can be frozen, as the time slicer last reported.
    pub(super) schedulable: bool,
    pub(super) began: Time,
    /// A time by which the command had called `exec`, and so would have received a signal.
    executed: Time,
    pub(super) ending: Option<JobEnding>,
    /// Whether the time slicer has been asked to drop the job.
    pub(super) retiring: bool,
    /// The parts for which we made a leaf, or tried to.
    pub(super) parts: BTreeSet<FreezeUnit>,
    /// The description from the user's flags, which overrides `inherited`.
    flagged: Description,
    /// The description from the job's environment.
    inherited: Description,
    /// Whether the user has been warned of a bad value in the job's environment.
    has_warned: bool,
    meter: UsageMeter,
    progress: ProgressMeter,
    /// The clocks of the running ranks, by pid.
    clocks: BTreeMap<u32, RankClock>,
    /// The job's live processes that have an MPI library, by pid.
    processes: BTreeMap<u32, (ProcessStage, Option<Pidfd>)>,
    /// When the job last had a rank or a launcher, or else when it began.
    last_mpi_sign: Time,
    /// The processes that the job had when it was signalled to end.
    leaving: Option<Vec<Pidfd>>,
    /// The scan that explains why a job has no ranks. It runs only for a job that is our own child
    /// process, until the first rank appears.
    pub(super) search: Option<RankSearch>,
}

impl SupervisedJob {
    pub(super) fn new(
        leader: Leader,
        (flagged, inherited): (Description, Description),
        began: Time,
        executed: Time,
    ) -> Self {
        Self {
            leader,
            schedulable: false,
            began,
            executed,
            ending: None,
            retiring: false,
            parts: BTreeSet::new(),
            flagged,
            inherited,
            has_warned: false,
            meter: UsageMeter::default(),
            progress: ProgressMeter::default(),
            clocks: BTreeMap::new(),
            processes: BTreeMap::new(),
            last_mpi_sign: began,
            leaving: None,
            search: None,
        }
    }

    /// Records that a process reached `step`, or exited (`None`).
    pub(super) fn record(&mut self, now: Time, pid: u32, step: Option<ProcessStage>) {
        self.last_mpi_sign = now;
        if step.is_some_and(|step| step != ProcessStage::Candidate) {
            self.search = None;
        }
        if let Some(step) = step {
            self.processes.entry(pid).or_insert_with(|| (step, Pidfd::open(pid).ok())).0 = step;
        } else {
            self.processes.remove(&pid);
        }
    }

    pub(super) fn steps(&self) -> Vec<(u32, ProcessStage)> {
        self.processes.iter().map(|(&pid, &(step, _))| (pid, step)).collect()
    }

    pub(super) fn has_ranks(&self) -> bool {
        self.processes.values().any(|(step, _)| *step != ProcessStage::Candidate)
    }

    pub(super) fn description(&self) -> Description {
        self.flagged.or(self.inherited)
    }

    /// Updates the description from a process's environment, and returns whether it changed.
    /// Only the job's first bad value is returned as an error.
    pub(super) fn read_environment(&mut self, pid: u32) -> Result<bool, String> {
        let (variables, before) = (Variables::of(pid), self.description());
        match Description::from_environment(|name| variables.get(name)) {
            Ok(read) => self.inherited = read.or(self.inherited),
            Err(cause) if !std::mem::replace(&mut self.has_warned, true) => return Err(cause),
            Err(_) => {}
        }
        Ok(self.description() != before)
    }

    /// The usage of the job as a whole. `frozen` is its total frozen time so far.
    pub(super) fn measure(&mut self, now: Time, frozen: Duration) -> JobUsage {
        let running = now.since(self.began).saturating_sub(frozen);
        let SteadyCalls { count, time_s, per_step, .. } = self.steady_calls(now);
        let usage = self.meter.read(now, self.leader.id(), self.running_ranks(), running);
        JobUsage { steady_calls: count, steady_s: time_s, calls_per_step: per_step, ..usage }
    }

    pub(super) fn steady_calls(&mut self, now: Time) -> SteadyCalls {
        self.progress
            .read(now, &Vec::from_iter(self.clocks.iter().map(|(&pid, clock)| (pid, clock))))
    }

    pub(super) fn follow_clock(&mut self, pid: u32, stage: RankStage) {
        match stage {
            RankStage::Running(clock) => self.clocks.insert(pid, clock),
            _ => self.clocks.remove(&pid),
        };
    }

    /// Sends the job's `--stop-with` signal to its ranks, or to a plain command's processes.
    /// Only processes with a handler get the signal, since it could kill any other.
    pub(super) fn warn_of_freeze(&self) {
        let StopWith::Signal(number) = self.description().stop() else { return };
        let Ok(signal) = Signal::try_from(number) else { return };
        let warn = |pid: u32, process: &Pidfd| {
            if catches(pid, signal) {
                // The process may have just exited.
                let _ = process.signal(Some(signal));
            }
        };
        let ranks = self.running_ranks();
        for pid in &ranks {
            if let Some(process) = &self.processes[pid].1 {
                warn(*pid, process);
            }
        }
        let others = if ranks.is_empty() { self.leader.family() } else { Vec::new() };
        for stat in others.iter().filter(|it| !is_launcher_name(&it.comm)) {
            if let Ok(process) = Pidfd::of(stat) {
                warn(stat.pid.cast_unsigned(), &process);
            }
        }
    }

    fn ranks(&self) -> impl Iterator<Item = &Pidfd> {
        self.processes.values().filter_map(|(_, handle)| handle.as_ref())
    }

    fn running_ranks(&self) -> Vec<u32> {
        let running = self.processes.iter().filter(|(_, (step, _))| *step == ProcessStage::Running);
        running.map(|(&pid, _)| pid).collect()
    }

    /// Whether the job is a plain command: it has had no rank and no launcher for [`MPI_INIT_GRACE`].
    /// Launchers are noticed only by this call, so call it often.
    pub(super) fn is_plain(&mut self, now: Time) -> bool {
        // A managed job has no cgroup to freeze until its keeper is ready.
        let is_early = matches!(&self.leader, Leader::Keeper(keeper) if !keeper.is_ready());
        let has_launcher = || self.leader.family().iter().any(|stat| is_launcher_name(&stat.comm));
        if is_early || self.has_ranks() || has_launcher() {
            self.last_mpi_sign = now;
        }
        self.leader.id().is_some() && now.since(self.last_mpi_sign) >= MPI_INIT_GRACE
    }

    /// Signals the processes that a terminal would: the command, and its descendants in the same
    /// process group. Launchers keep their ranks in other groups, and forward the signal to them.
    pub(super) fn signal(&mut self, signal: Signal, group_signalled_at: Option<Time>) {
        let leader = match &self.leader {
            Leader::Child(child) => child.id(),
            Leader::Keeper(keeper) => return keeper.tell(KeeperOrder::Signal(signal as i32)),
            Leader::External { .. } => {
                for rank in self.ranks() {
                    let _ = rank.signal(Some(signal));
                }
                return;
            }
        };
        let group = getpgid(Some(pid(leader))).ok();
        let was_running = group_signalled_at.is_some_and(|then| self.executed < then);
        let was_signalled = was_running && group == Some(getpgrp());
        let leaving = self.leaving.get_or_insert_default();
        for stat in family(leader) {
            let Ok(process) = Pidfd::of(&stat) else { continue };
            if !was_signalled && group.is_some_and(|group| group.as_raw() == stat.pgrp) {
                // The process may have just exited, or belong to another user.
                let _ = process.signal(Some(signal));
            }
            leaving.push(process);
        }
    }

    /// Kills every process that is known to belong to the job.
    pub(super) fn kill(&mut self) {
        if let Leader::Keeper(keeper) = &self.leader {
            return keeper.tell(KeeperOrder::Kill);
        }
        let descendants: Vec<Pidfd> = self.leader.family().iter().flat_map(Pidfd::of).collect();
        let earlier = self.leaving.take().unwrap_or_default();
        for process in descendants.iter().chain(&earlier).chain(self.ranks()) {
            let _ = process.signal(Some(Signal::SIGKILL));
        }
    }

    /// Whether the job can be reported. A shell dies of a signal at once, while the `mpirun` under
    /// it is still ending its ranks, so a signalled job is over only when all its processes are.
    pub(super) fn is_over(&self, now: Time) -> bool {
        let Some(ending) = self.ending else { return false };
        let have_left = self
            .leaving
            .as_ref()
            .is_none_or(|all| all.iter().chain(self.ranks()).all(Pidfd::has_exited));
        have_left && (!self.has_ranks() || now.since(ending.at) >= LINGER)
    }
}

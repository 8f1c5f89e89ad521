//! A launched job, from the supervisor's side: its processes, and how it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::time::Duration;

use lockstep_model::{Description, Exit, JobUsage, StopWith, Time};
use lockstep_sys::process::{Pidfd, Variables, catches, family, pid};
use nix::sys::signal::Signal;
use nix::unistd::{getpgid, getpgrp};
use procfs::process::Stat;

use super::meter::Meter;
use super::rank_search::RankSearch;
use crate::keeper::Order;
use crate::spawn::is_launcher;
use crate::supervisor::Keeper;
use crate::time_slicer::{GRACE, Part, Step};

/// How long ranks may outlive the command before the job is reported without their end.
const LINGER: Duration = Duration::from_secs(2);

/// What holds a job's processes together.
pub(crate) enum Leader {
    /// Its command, which is not reaped until the job is reported, so its id names nothing else.
    Child(Child),
    Keeper(Keeper),
    /// Nothing of ours: something else started it, and only its ranks are known.
    Found {
        local: String,
        adopted: bool,
    },
}

impl Leader {
    /// The ancestor of the job's processes.
    pub(crate) fn id(&self) -> Option<u32> {
        match self {
            Self::Child(child) => Some(child.id()),
            Self::Keeper(keeper) => Some(keeper.pid),
            Self::Found { .. } => None,
        }
    }

    pub(crate) fn knows_exit(&self) -> bool {
        match self {
            Self::Child(_) => true,
            Self::Keeper(keeper) => keeper.status.end.is_some(),
            Self::Found { .. } => false,
        }
    }

    /// The job's processes, as far as they descend from it.
    fn family(&self) -> Vec<Stat> {
        let all = self.id().map(family).unwrap_or_default();
        all.into_iter().skip(matches!(self, Self::Keeper(_)).into()).collect()
    }
}

pub(crate) struct Launched {
    pub(crate) leader: Leader,
    /// As the engine last said.
    pub(crate) schedulable: bool,
    pub(crate) began: Time,
    /// By then its program had been executed, and so could take a signal.
    executed: Time,
    pub(crate) exit: Option<(Exit, Time)>,
    /// Whether the engine has been asked to let go of it.
    pub(crate) retiring: bool,
    /// The parts for which a leaf was made, or tried.
    pub(crate) parts: BTreeSet<Part>,
    /// What the user's flags say of it, and what its environment does.
    flagged: Description,
    inherited: Description,
    /// Whether the user has heard of a bad value in that environment.
    has_complained: bool,
    meter: Meter,
    /// The live processes with an MPI library.
    processes: BTreeMap<u32, (Step, Option<Pidfd>)>,
    /// The last sign that this is an MPI job, or its launch.
    last_mpi_sign: Time,
    /// Once it has been asked to end: the processes that it had then.
    leaving: Option<Vec<Pidfd>>,
    /// For a direct job, until it has a rank.
    pub(crate) search: Option<RankSearch>,
}

impl Launched {
    pub(crate) fn new(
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
            exit: None,
            retiring: false,
            parts: BTreeSet::new(),
            flagged,
            inherited,
            has_complained: false,
            meter: Meter::default(),
            processes: BTreeMap::new(),
            last_mpi_sign: began,
            leaving: None,
            search: None,
        }
    }

    pub(crate) fn record(&mut self, now: Time, pid: u32, step: Option<Step>) {
        self.last_mpi_sign = now;
        if step.is_some_and(|step| step != Step::Candidate) {
            self.search = None;
        }
        match step {
            Some(step) => {
                self.processes.entry(pid).or_insert_with(|| (step, Pidfd::open(pid).ok())).0 = step;
            }
            None => _ = self.processes.remove(&pid),
        }
    }

    pub(crate) fn steps(&self) -> Vec<(u32, Step)> {
        self.processes.iter().map(|(&pid, &(step, _))| (pid, step)).collect()
    }

    pub(crate) fn has_ranks(&self) -> bool {
        self.processes.values().any(|(step, _)| *step != Step::Candidate)
    }

    pub(crate) fn description(&self) -> Description {
        self.flagged.or(self.inherited)
    }

    /// Learns from a process's environment, and says if the description changed. It fails only once.
    pub(crate) fn hear(&mut self, pid: u32) -> Result<bool, String> {
        let (variables, before) = (Variables::of(pid), self.description());
        match Description::from_environment(|name| variables.get(name)) {
            Ok(said) => self.inherited = said.or(self.inherited),
            Err(cause) if !std::mem::replace(&mut self.has_complained, true) => return Err(cause),
            Err(_) => {}
        }
        Ok(self.description() != before)
    }

    /// Its totals as a whole, after `frozen` in all.
    pub(crate) fn measure(&mut self, now: Time, frozen: Duration) -> JobUsage {
        let running = now.since(self.began).saturating_sub(frozen);
        self.meter.read(now, self.leader.id(), self.running_ranks(), running)
    }

    /// Tells its ranks, or else the plain command, that a freeze is coming. Only processes with a
    /// handler are told, since the signal could kill any other.
    pub(crate) fn warn(&self) {
        let StopWith::Signal(number) = self.description().stop() else { return };
        let Ok(signal) = Signal::try_from(number) else { return };
        let tell = |pid: u32, process: &Pidfd| {
            // It may have just ended.
            let _ = catches(pid, signal).then(|| process.signal(Some(signal)));
        };
        let ranks = self.running_ranks();
        for pid in &ranks {
            self.processes[pid].1.iter().for_each(|process| tell(*pid, process));
        }
        let others = if ranks.is_empty() { self.leader.family() } else { Vec::new() };
        for stat in others.iter().filter(|it| !is_launcher(&it.comm)) {
            Pidfd::of(stat).iter().for_each(|process| tell(stat.pid.cast_unsigned(), process));
        }
    }

    fn ranks(&self) -> impl Iterator<Item = &Pidfd> {
        self.processes.values().filter_map(|(_, handle)| handle.as_ref())
    }

    fn running_ranks(&self) -> Vec<u32> {
        let running = self.processes.iter().filter(|(_, (step, _))| *step == Step::Running);
        running.map(|(&pid, _)| pid).collect()
    }

    /// Whether it has gone a grace period with no rank and no launcher. Call it often.
    pub(crate) fn is_plain(&mut self, now: Time) -> bool {
        // Until its keeper is ready, it has no cgroup to freeze.
        let is_early = matches!(&self.leader, Leader::Keeper(keeper) if !keeper.is_ready());
        let has_launcher = || self.leader.family().iter().any(|stat| is_launcher(&stat.comm));
        if is_early || self.has_ranks() || has_launcher() {
            self.last_mpi_sign = now;
        }
        self.leader.id().is_some() && now.since(self.last_mpi_sign) >= GRACE
    }

    /// Signals what a terminal would: the command, and its descendants in its process group.
    /// Launchers keep their ranks in other groups, and pass the signal on themselves.
    pub(crate) fn signal(&mut self, signal: Signal, group_signalled_at: Option<Time>) {
        let leader = match &self.leader {
            Leader::Child(child) => child.id(),
            Leader::Keeper(keeper) => return keeper.tell(Order::Signal(signal as i32)),
            Leader::Found { .. } => {
                return self.ranks().for_each(|rank| _ = rank.signal(Some(signal)));
            }
        };
        let group = getpgid(Some(pid(leader))).ok();
        let was_running = group_signalled_at.is_some_and(|then| self.executed < then);
        let has_it = was_running && group == Some(getpgrp());
        let leaving = self.leaving.get_or_insert_default();
        for stat in family(leader) {
            let Ok(process) = Pidfd::of(&stat) else { continue };
            if !has_it && group.is_some_and(|group| group.as_raw() == stat.pgrp) {
                // It may have just ended, or belong to another user.
                let _ = process.signal(Some(signal));
            }
            leaving.push(process);
        }
    }

    /// Kills every process that is known to be the job's.
    pub(crate) fn kill(&mut self) {
        if let Leader::Keeper(keeper) = &self.leader {
            return keeper.tell(Order::Kill);
        }
        let descendants: Vec<Pidfd> = self.leader.family().iter().flat_map(Pidfd::of).collect();
        let earlier = self.leaving.take().unwrap_or_default();
        for process in descendants.iter().chain(&earlier).chain(self.ranks()) {
            let _ = process.signal(Some(Signal::SIGKILL));
        }
    }

    /// A shell dies of a signal at once, while the `mpirun` under it still ends its ranks. So a job
    /// that was asked to end is over only when its processes have.
    pub(crate) fn is_over(&self, now: Time) -> bool {
        let Some((_, ended)) = self.exit else { return false };
        let left = self
            .leaving
            .as_ref()
            .is_none_or(|all| all.iter().chain(self.ranks()).all(Pidfd::has_exited));
        left && (!self.has_ranks() || now.since(ended) >= LINGER)
    }
}

//! Decides which parts of a job may be frozen, from the MPI stages of its processes. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::Time;
use lockstep_observe::RankStage;

/// How long a command or process gets to reach `MPI_Init` before it is assumed not to use MPI.
pub(crate) const MPI_INIT_GRACE: Duration = Duration::from_secs(1);

/// A part of a job that is frozen as a unit, through one leaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FreezeUnit {
    /// Everything but the MPI processes. This part has a leaf only while the job is a plain
    /// command, with no ranks and no launcher.
    Rest,
    /// A process with an MPI library.
    Process(u32),
}

/// What is frozen when a job's slice ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FreezeScope {
    /// Only the running ranks.
    Ranks,
    /// The whole command.
    Whole,
}

/// A process's stage as the observer reports it, without the rank's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProcessStage {
    Candidate,
    Initializing,
    Running,
    Finished,
}

impl ProcessStage {
    /// `None` if the process is gone.
    pub(crate) fn of(stage: &RankStage) -> Option<Self> {
        match stage {
            RankStage::Candidate => Some(Self::Candidate),
            RankStage::Initializing => Some(Self::Initializing),
            RankStage::Running(_) => Some(Self::Running),
            RankStage::Finished => Some(Self::Finished),
            RankStage::Gone => None,
        }
    }
}

/// The facts about one job that decide whether it may be frozen.
#[derive(Debug, Default)]
pub(super) struct Eligibility {
    /// Each process's stage, and the time until which it is expected to enter `MPI_Init`.
    processes: BTreeMap<u32, (ProcessStage, Time)>,
    exempt_until: Time,
}

impl Eligibility {
    pub(super) fn record(&mut self, now: Time, pid: u32, stage: Option<ProcessStage>) {
        let Some(stage) = stage else {
            self.processes.remove(&pid);
            return;
        };
        // If ranks are already running, a new MPI process is more likely their child than a late
        // rank, so it does not delay freezing.
        let may_be_a_peer = stage == ProcessStage::Candidate && self.ranks().next().is_none();
        self.processes.insert(pid, (stage, if may_be_a_peer { now + MPI_INIT_GRACE } else { now }));
    }

    /// Keeps the job from being frozen before `until`.
    pub(super) fn exempt(&mut self, until: Time) {
        self.exempt_until = self.exempt_until.max(until);
    }

    /// What may be frozen now, or `None` if the job must keep running. Ranks are frozen all
    /// together or not at all.
    pub(super) fn scope(
        &self,
        now: Time,
        has_leaf: impl Fn(FreezeUnit) -> bool,
    ) -> Option<FreezeScope> {
        let starting = |&(stage, expected_until): &(ProcessStage, Time)| {
            stage == ProcessStage::Initializing || now < expected_until
        };
        if now < self.exempt_until || self.processes.values().any(starting) {
            None
        } else if self.ranks().next().is_some() {
            self.ranks().all(|pid| has_leaf(FreezeUnit::Process(pid))).then_some(FreezeScope::Ranks)
        } else {
            let plain = self.processes.values().all(|&(stage, _)| stage == ProcessStage::Candidate);
            (plain && has_leaf(FreezeUnit::Rest)).then_some(FreezeScope::Whole)
        }
    }

    /// Whether freezing `scope` freezes `unit`.
    pub(super) fn covers(&self, scope: FreezeScope, unit: FreezeUnit) -> bool {
        match unit {
            FreezeUnit::Rest => scope == FreezeScope::Whole,
            FreezeUnit::Process(pid) => (self.processes.get(&pid)).is_some_and(|&(stage, _)| {
                scope == FreezeScope::Whole || stage == ProcessStage::Running
            }),
        }
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.processes.values().any(|&(stage, _)| stage == ProcessStage::Finished)
    }

    fn ranks(&self) -> impl Iterator<Item = u32> {
        self.processes
            .iter()
            .filter(|(_, (stage, _))| *stage == ProcessStage::Running)
            .map(|(&pid, _)| pid)
    }
}

#[cfg(test)]
mod tests {
    use super::ProcessStage::{Candidate, Finished, Initializing, Running};
    use super::*;

    const START: Time = Time(Duration::from_secs(100));

    fn eligibility(stages: &[ProcessStage]) -> Eligibility {
        let mut eligibility = Eligibility::default();
        for (pid, &stage) in (1..).zip(stages) {
            eligibility.record(START, pid, Some(stage));
        }
        eligibility
    }

    #[test]
    fn nothing_is_frozen_during_mpi_init() {
        assert_eq!(
            eligibility(&[Running, Initializing]).scope(START + MPI_INIT_GRACE * 99, |_| true),
            None
        );
    }

    #[test]
    fn a_candidate_that_started_with_the_ranks_is_waited_for_but_not_for_ever() {
        let eligibility = eligibility(&[Candidate, Running]);
        assert_eq!(eligibility.scope(START, |_| true), None);
        assert_eq!(eligibility.scope(START + MPI_INIT_GRACE, |_| true), Some(FreezeScope::Ranks));
    }

    #[test]
    fn a_ranks_child_does_not_delay_freezing() {
        assert_eq!(
            eligibility(&[Running, Candidate]).scope(START, |_| true),
            Some(FreezeScope::Ranks)
        );
    }

    #[test]
    fn one_rank_without_a_leaf_keeps_all_running() {
        assert_eq!(
            eligibility(&[Running, Running]).scope(START, |unit| unit != FreezeUnit::Process(2)),
            None
        );
    }

    #[test]
    fn launchers_and_finished_ranks_keep_running() {
        let eligibility = eligibility(&[Running, Finished]);
        let covered = [FreezeUnit::Rest, FreezeUnit::Process(1), FreezeUnit::Process(2)];
        assert_eq!(
            covered.map(|unit| eligibility.covers(FreezeScope::Ranks, unit)),
            [false, true, false]
        );
    }

    #[test]
    fn only_a_plain_command_is_frozen_as_a_whole() {
        let later = START + MPI_INIT_GRACE;
        assert_eq!(eligibility(&[Candidate]).scope(later, |_| true), Some(FreezeScope::Whole));
        assert_eq!(eligibility(&[]).scope(later, |_| false), None);
        assert_eq!(eligibility(&[Finished]).scope(later, |_| true), None);
    }

    #[test]
    fn a_short_exemption_does_not_end_a_long_one() {
        let mut eligibility = eligibility(&[Running]);
        eligibility.exempt(START + MPI_INIT_GRACE * 2);
        eligibility.exempt(START + MPI_INIT_GRACE);
        assert_eq!(eligibility.scope(START + MPI_INIT_GRACE, |_| true), None);
        assert_eq!(
            eligibility.scope(START + MPI_INIT_GRACE * 2, |_| true),
            Some(FreezeScope::Ranks)
        );
    }
}

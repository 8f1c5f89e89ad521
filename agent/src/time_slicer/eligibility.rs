//! Decides which parts of a job may be frozen, from the MPI stages of its processes. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::Time;
use lockstep_observe::Stage;

/// How long a command or process gets to reach `MPI_Init` before it is assumed not to use MPI.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// A part of a job that is frozen as a unit, through one leaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    /// Everything but the MPI processes. This part has a leaf only while the job is a plain
    /// command, with no ranks and no launcher.
    Rest,
    /// A process with an MPI library.
    Process(u32),
}

/// What is frozen when a job's slice ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Only the running ranks.
    Ranks,
    /// The whole command.
    Whole,
}

/// A process's stage as the observer reports it, without the rank's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Candidate,
    Initializing,
    Running,
    Finished,
}

impl Step {
    /// `None` if the process is gone.
    pub(crate) fn of(stage: &Stage) -> Option<Self> {
        match stage {
            Stage::Candidate => Some(Self::Candidate),
            Stage::Initializing => Some(Self::Initializing),
            Stage::Running(_) => Some(Self::Running),
            Stage::Finished => Some(Self::Finished),
            Stage::Gone => None,
        }
    }
}

/// The facts about one job that decide whether it may be frozen.
#[derive(Debug, Default)]
pub(super) struct Eligibility {
    /// Each process's stage, and the time until which it is expected to enter `MPI_Init`.
    processes: BTreeMap<u32, (Step, Time)>,
    exempt_until: Time,
}

impl Eligibility {
    pub(super) fn record(&mut self, now: Time, pid: u32, step: Option<Step>) {
        let Some(step) = step else {
            self.processes.remove(&pid);
            return;
        };
        // If ranks are already running, a new MPI process is more likely their child than a late
        // rank, so it does not delay freezing.
        let may_be_a_peer = step == Step::Candidate && self.ranks().next().is_none();
        self.processes.insert(pid, (step, if may_be_a_peer { now + GRACE } else { now }));
    }

    /// Keeps the job from being frozen before `until`.
    pub(super) fn exempt(&mut self, until: Time) {
        self.exempt_until = self.exempt_until.max(until);
    }

    /// What may be frozen now, or `None` if the job must keep running. Ranks are frozen all
    /// together or not at all.
    pub(super) fn extent(&self, now: Time, has_leaf: impl Fn(Part) -> bool) -> Option<Extent> {
        let starting = |&(step, expected_until): &(Step, Time)| {
            step == Step::Initializing || now < expected_until
        };
        if now < self.exempt_until || self.processes.values().any(starting) {
            None
        } else if self.ranks().next().is_some() {
            self.ranks().all(|pid| has_leaf(Part::Process(pid))).then_some(Extent::Ranks)
        } else {
            let plain = self.processes.values().all(|&(step, _)| step == Step::Candidate);
            (plain && has_leaf(Part::Rest)).then_some(Extent::Whole)
        }
    }

    /// Whether freezing `extent` freezes `part`.
    pub(super) fn covers(&self, extent: Extent, part: Part) -> bool {
        match part {
            Part::Rest => extent == Extent::Whole,
            Part::Process(pid) => (self.processes.get(&pid))
                .is_some_and(|&(step, _)| extent == Extent::Whole || step == Step::Running),
        }
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.processes.values().any(|&(step, _)| step == Step::Finished)
    }

    fn ranks(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().filter(|(_, (step, _))| *step == Step::Running).map(|(&pid, _)| pid)
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Candidate, Finished, Initializing, Running};
    use super::*;

    const START: Time = Time(Duration::from_secs(100));

    fn eligibility(steps: &[Step]) -> Eligibility {
        let mut eligibility = Eligibility::default();
        (1..).zip(steps).for_each(|(pid, &step)| eligibility.record(START, pid, Some(step)));
        eligibility
    }

    #[test]
    fn nothing_is_frozen_during_mpi_init() {
        assert_eq!(
            eligibility(&[Running, Initializing]).extent(START + GRACE * 99, |_| true),
            None
        );
    }

    #[test]
    fn a_candidate_that_started_with_the_ranks_is_waited_for_but_not_for_ever() {
        let eligibility = eligibility(&[Candidate, Running]);
        assert_eq!(eligibility.extent(START, |_| true), None);
        assert_eq!(eligibility.extent(START + GRACE, |_| true), Some(Extent::Ranks));
    }

    #[test]
    fn a_ranks_child_does_not_buy_the_job_free_time() {
        assert_eq!(eligibility(&[Running, Candidate]).extent(START, |_| true), Some(Extent::Ranks));
    }

    #[test]
    fn one_rank_without_a_leaf_keeps_all_running() {
        assert_eq!(
            eligibility(&[Running, Running]).extent(START, |part| part != Part::Process(2)),
            None
        );
    }

    #[test]
    fn launchers_and_finished_ranks_keep_running() {
        let eligibility = eligibility(&[Running, Finished]);
        let covered = [Part::Rest, Part::Process(1), Part::Process(2)];
        assert_eq!(
            covered.map(|part| eligibility.covers(Extent::Ranks, part)),
            [false, true, false]
        );
    }

    #[test]
    fn only_a_plain_command_is_frozen_as_a_whole() {
        let later = START + GRACE;
        assert_eq!(eligibility(&[Candidate]).extent(later, |_| true), Some(Extent::Whole));
        assert_eq!(eligibility(&[]).extent(later, |_| false), None);
        assert_eq!(eligibility(&[Finished]).extent(later, |_| true), None);
    }

    #[test]
    fn a_short_exemption_does_not_end_a_long_one() {
        let mut eligibility = eligibility(&[Running]);
        eligibility.exempt(START + GRACE * 2);
        eligibility.exempt(START + GRACE);
        assert_eq!(eligibility.extent(START + GRACE, |_| true), None);
        assert_eq!(eligibility.extent(START + GRACE * 2, |_| true), Some(Extent::Ranks));
    }
}

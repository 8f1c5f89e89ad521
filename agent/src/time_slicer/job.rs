//! The time slicer's state for one job, whose leaves are frozen and thawed together.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use lockstep_model::{Description, StopWith, Time};
use lockstep_observe::{ParkingBudget, RankClock, RankStage};

use super::eligibility::{Eligibility, FreezeScope, FreezeUnit, ProcessStage};
use super::freeze_state::{FreezeReason, FreezeState};
use super::parking::{ParkCounters, Parking, ParkingStyle};
use super::turns::ParkingTurn;
use super::warning::StopWarning;
use crate::freezer::Leaf;

/// How soon a new freeze is checked, and how often until it has taken effect.
const CHECK_AFTER: Duration = Duration::from_millis(10);

/// How often a completed freeze is checked again, because Slurm's `SIGCONT` can undo a stop by
/// signal.
const RECHECK_AFTER: Duration = Duration::from_secs(1);

/// A freeze is abandoned after this many failed checks in a row, which span one second.
const MAX_FAILED_CHECKS: u32 = 100;

#[derive(Default)]
pub(super) struct SlicedJob {
    pub(super) eligibility: Eligibility,
    pub(super) description: Description,
    pub(super) warning: StopWarning,
    /// Whether the job also runs on other nodes.
    pub(super) is_spread: bool,
    /// Whether a freeze or thaw of the job has ever failed. Only the first failure is reported.
    pub(super) has_failed: bool,
    released: bool,
    /// What may be frozen, as of the last [`review`](Self::review).
    scope: Option<FreezeScope>,
    freeze_states: BTreeMap<FreezeUnit, FreezeState>,
    clocks: BTreeMap<FreezeUnit, RankClock>,
    frozen_since: Option<Time>,
    frozen: Duration,
    check_at: Option<Time>,
    failed_checks: u32,
    pub(super) parking: Option<Parking>,
}

impl SlicedJob {
    pub(super) fn record(&mut self, now: Time, pid: u32, stage: RankStage) {
        self.eligibility.record(now, pid, ProcessStage::of(&stage));
        // Parking restarts with the new set of ranks. If a thaw fails here, `park` tries it again.
        let _ = self.stop_parking();
        match stage {
            RankStage::Running(clock) => self.clocks.insert(FreezeUnit::Process(pid), clock),
            _ => self.clocks.remove(&FreezeUnit::Process(pid)),
        };
    }

    pub(super) fn add(&mut self, unit: FreezeUnit, leaf: Leaf) {
        self.freeze_states.insert(unit, FreezeState::new(leaf));
    }

    pub(super) fn remove(&mut self, unit: FreezeUnit) {
        self.freeze_states.remove(&unit);
    }

    pub(super) fn is_schedulable(&self) -> bool {
        self.scope.is_some()
    }

    /// Whether other jobs must wait during this job's slot. They do until it is ending, whether it
    /// can be frozen itself or not.
    pub(super) fn has_claim(&self) -> bool {
        !self.released
    }

    pub(super) fn needs_warning(&self) -> bool {
        matches!(self.description.stop(), StopWith::Signal(_))
    }

    /// Whether the job needs no warning before a freeze, or has had its warning and grace period.
    pub(super) fn is_warned(&self) -> bool {
        !self.needs_warning() || self.warning == StopWarning::Served
    }

    /// Whether the job is frozen for another job's turn. Parked ranks do not count.
    pub(super) fn is_frozen(&self) -> bool {
        self.frozen_since.is_some()
    }

    /// The job's total frozen time up to `now`.
    pub(super) fn frozen_by(&self, now: Time) -> Duration {
        self.frozen + self.frozen_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Exempts the job from freezing for good.
    pub(super) fn release(&mut self) {
        self.released = true;
    }

    /// Asks [`Eligibility`] what may be frozen now, and thaws the job if the answer has changed.
    pub(super) fn review(&mut self, now: Time) -> io::Result<()> {
        let may_stop = !self.released && self.description.stop() != StopWith::Never;
        let scope = self
            .eligibility
            .scope(now, |unit| self.freeze_states.contains_key(&unit))
            .filter(|_| may_stop);
        // When signals do the freezing, the two scopes cover some of the same processes. Thaw now,
        // so that a later thaw of the old scope cannot undo a freeze of the new one.
        if std::mem::replace(&mut self.scope, scope) == scope { Ok(()) } else { self.thaw(now) }
    }

    /// Freezes the parts that [`Eligibility`] allows and thaws the rest. Idempotent.
    pub(super) fn freeze(&mut self, now: Time) -> io::Result<()> {
        let Some(scope) = self.scope else { return self.thaw(now) };
        self.frozen_since.get_or_insert(now);
        for (&unit, state) in &mut self.freeze_states {
            if !self.eligibility.covers(scope, unit) {
                state.release(FreezeReason::Slice)?;
                continue;
            }
            if !state.is_frozen() {
                self.check_at = Some(now + CHECK_AFTER);
            }
            state.hold(FreezeReason::Slice, self.clocks.get(&unit))?;
        }
        Ok(())
    }

    /// Ends the job's freeze for another job's turn. Idempotent.
    pub(super) fn thaw(&mut self, now: Time) -> io::Result<()> {
        self.thaw_each(now, |state| state.release(FreezeReason::Slice))
    }

    /// Updates the state after the guardian thawed the job at the time `then`.
    pub(super) fn was_thawed(&mut self, then: Time, now: Time) -> io::Result<()> {
        self.parking = None;
        self.thaw_each(then, |state| state.was_thawed(now.since(then)))
    }

    /// Checks that a freeze has taken effect, if a check is due. Fails after too many failed
    /// checks.
    pub(super) fn confirm(&mut self, now: Time) -> io::Result<()> {
        if self.check_at.take_if(|due| *due <= now).is_none() {
            return Ok(());
        }
        if self.failed_checks == 0 {
            for state in self.freeze_states.values_mut() {
                state.unconfirm();
            }
        }
        let mut all_stopped = true;
        for state in self.freeze_states.values_mut() {
            all_stopped &= state.confirm();
        }
        self.failed_checks = if all_stopped { 0 } else { self.failed_checks + 1 };
        if self.failed_checks >= MAX_FAILED_CHECKS {
            self.failed_checks = 0;
            return Err(io::Error::other("a process does not stop; it may be blocked on I/O"));
        }
        self.check_at = Some(now + if all_stopped { RECHECK_AFTER } else { CHECK_AFTER });
        Ok(())
    }

    /// Parks waiting ranks if that is the job's turn and [`Eligibility`] allows it. Idempotent.
    pub(super) fn park(
        &mut self,
        now: Time,
        turn: ParkingTurn,
        mut style: ParkingStyle,
        counters: &mut ParkCounters,
    ) -> io::Result<()> {
        // A rank that is in `MPI_Finalize` may need the others at any moment.
        let is_allowed = self.scope == Some(FreezeScope::Ranks) && !self.eligibility.is_finishing();
        if turn == ParkingTurn::Never || !is_allowed {
            return self.stop_parking();
        }
        // A loop that polls as it works would be slowed, and the speed alone must show its full pace.
        style.budget.spares_polls &= turn != ParkingTurn::Counting;
        if self.parking_budget().is_some_and(|it| it != style.budget) {
            self.stop_parking()?;
        }
        let parking = match &mut self.parking {
            Some(parking) => parking,
            idle => idle.insert(Parking::start(now, &self.clocks, self.is_spread, style)?),
        };
        if turn != ParkingTurn::Now {
            return parking.pause(&mut self.freeze_states);
        }
        parking.step(now, &mut self.freeze_states, counters)
    }

    pub(super) fn parking_budget(&self) -> Option<ParkingBudget> {
        self.parking.as_ref().map(|parking| parking.budget)
    }

    pub(super) fn stop_parking(&mut self) -> io::Result<()> {
        self.parking = None;
        let mut outcome = Ok(());
        for state in self.freeze_states.values_mut() {
            outcome = outcome.and(state.release(FreezeReason::Park));
        }
        outcome
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.check_at.into_iter().chain(self.parking.as_ref().and_then(Parking::deadline)).min()
    }

    /// Returns the job's total frozen time. Dropping its freeze states thaws it.
    pub(super) fn finish(self, now: Time) -> Duration {
        self.frozen_by(now)
    }

    /// Thaws every leaf, even after one has failed, and returns the first error.
    fn thaw_each(
        &mut self,
        at: Time,
        mut thaw: impl FnMut(&mut FreezeState) -> io::Result<()>,
    ) -> io::Result<()> {
        self.check_at = None;
        if let Some(since) = self.frozen_since.take() {
            self.frozen += at.since(since);
        }
        let mut outcome = Ok(());
        for state in self.freeze_states.values_mut() {
            outcome = outcome.and(thaw(state));
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::{Cgroup, CgroupVersion};

    /// A plain command in a fake cgroup that never reports being frozen.
    fn stuck_job() -> (SlicedJob, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("cgroup.freeze"), "0").unwrap();
        std::fs::write(dir.path().join("cgroup.events"), "populated 1\nfrozen 0\n").unwrap();
        let mut job = SlicedJob::default();
        job.add(
            FreezeUnit::Rest,
            Leaf::cgroup(CgroupVersion::V2, &Cgroup::at(dir.path())).unwrap(),
        );
        job.review(Time::default()).unwrap();
        (job, dir)
    }

    fn is_frozen(dir: &tempfile::TempDir) -> bool {
        std::fs::read(dir.path().join("cgroup.freeze")).unwrap() == b"1"
    }

    fn at(ms: u64) -> Time {
        Time(Duration::from_millis(ms))
    }

    #[test]
    fn a_freeze_that_never_takes_effect_is_abandoned_even_if_slices_are_short() {
        let (mut job, _dir) = stuck_job();
        let gave_up = (0..400).map(|tick| tick * 10).find(|&ms| {
            let overdue = job.confirm(at(ms)).is_err();
            if ms % 200 < 100 { job.freeze(at(ms)) } else { job.thaw(at(ms)) }.unwrap();
            overdue
        });
        assert_eq!(gave_up, Some(1900));
    }

    #[test]
    fn a_process_in_mpi_init_thaws_the_job() {
        let (mut job, dir) = stuck_job();
        job.freeze(at(0)).unwrap();
        assert!(is_frozen(&dir));
        job.record(at(30), 7, RankStage::Initializing);
        job.review(at(30)).unwrap();
        assert!(!is_frozen(&dir));
        assert_eq!(job.finish(at(500)), Duration::from_millis(30));
    }

    #[test]
    fn time_after_the_guardians_thaw_is_not_frozen_time() {
        let (mut job, dir) = stuck_job();
        job.freeze(at(0)).unwrap();
        job.was_thawed(at(2000), at(9000)).unwrap();
        job.freeze(at(9500)).unwrap();
        assert!(is_frozen(&dir));
        assert_eq!(job.finish(at(9600)), Duration::from_millis(2100));
        assert!(!is_frozen(&dir));
    }
}

//! Parking: freezes a job's waiting ranks individually, so that other jobs get the CPU time that
//! those ranks would spend spinning.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use lockstep_abi::CallState;
use lockstep_model::Time;
use lockstep_observe::{ParkingBudget, RankClock, RankMonitor};
use lockstep_parking::{Neighbours, ParkingRule, RankStates, TimedParks};
use lockstep_sys::affinity;

use super::eligibility::FreezeUnit;
use super::freeze_state::{FreezeReason, FreezeState};

/// A call can begin before its wake-up is armed, so each check is followed by another until nothing
/// has changed. This limit keeps busy ranks from holding up the thread.
const MAX_CHECKS: usize = 3;

/// How often the ranks' traffic is read, to learn their neighbours, and their CPUs with it.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);

/// Parking counts over all jobs.
#[derive(Default)]
pub(super) struct ParkCounters {
    pub(super) parks: u64,
    pub(super) missed_deadlines: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct ParkingStyle {
    pub(super) budget: ParkingBudget,
    /// Whether the parked jobs come first, and others get only what they leave.
    pub(super) is_lending: bool,
}

impl ParkingStyle {
    /// For jobs that share cores as equals.
    pub(crate) const SHARING: Self = Self { budget: ParkingBudget::SHARING, is_lending: false };

    /// For jobs that may be slowed by this share of their time.
    pub(crate) fn lending(max_slowdown: f64) -> Self {
        Self {
            budget: ParkingBudget { share: max_slowdown * 0.75, spares_polls: false },
            is_lending: true,
        }
    }
}

struct MonitoredRanks {
    units: Vec<FreezeUnit>,
    monitors: Vec<RankMonitor>,
    states: Vec<CallState>,
    cpus: Vec<Vec<usize>>,
}

impl MonitoredRanks {
    /// Reads every rank's call state. Returns whether a rank has done something that should have
    /// caused a wake-up, or a parked rank's call has ended.
    fn refresh(&mut self, rule: &ParkingRule) -> bool {
        let mut has_changed = false;
        for (rank, (call, monitor)) in self.states.iter_mut().zip(&self.monitors).enumerate() {
            let before = std::mem::replace(call, monitor.call_state());
            has_changed |= before.calls != call.calls && !rule.wake_on(rank).is_empty()
                || before.inside != call.inside && rule.is_parked(rank);
        }
        has_changed
    }
}

impl RankStates for MonitoredRanks {
    fn states(&self) -> &[CallState] {
        &self.states
    }

    fn call_age(&self, rank: usize) -> Duration {
        self.monitors[rank].call_age()
    }

    fn dispatches(&self, rank: usize) -> Option<u64> {
        self.monitors[rank].dispatches()
    }
}

pub(super) struct Parking {
    pub(super) budget: ParkingBudget,
    monitored: MonitoredRanks,
    rule: ParkingRule,
    /// Present if the job also runs on other nodes.
    timed_parks: Option<TimedParks>,
    check_at: Option<Time>,
    read_traffic_at: Time,
}

impl Parking {
    pub(super) fn start(
        now: Time,
        clocks: &BTreeMap<FreezeUnit, RankClock>,
        is_spread: bool,
        ParkingStyle { budget, is_lending }: ParkingStyle,
    ) -> io::Result<Self> {
        let ranks = clocks.iter().filter_map(|(&unit, clock)| match unit {
            FreezeUnit::Process(pid) => {
                Some(RankMonitor::new(pid, clock, budget).map(|monitor| (unit, monitor)))
            }
            FreezeUnit::Rest => None,
        });
        let (units, monitors): (Vec<_>, Vec<_>) = ranks.collect::<io::Result<_>>()?;
        let states = vec![CallState::default(); units.len()];
        let mut rule = ParkingRule::new(units.len(), is_spread, now);
        rule.wakes_early = is_lending;
        Ok(Self {
            budget,
            rule,
            monitored: MonitoredRanks { units, monitors, states, cpus: Vec::new() },
            timed_parks: is_spread.then(TimedParks::default),
            check_at: None,
            read_traffic_at: now,
        })
    }

    pub(super) fn wakeup_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.monitored.monitors.iter().map(RankMonitor::wakeup_fd)
    }

    /// Clears pending wake-ups. Call it for every job before the first [`step`](Self::step), since
    /// jobs can share a wake-up ring.
    pub(super) fn clear_wakeups(&self) {
        for monitor in &self.monitored.monitors {
            monitor.clear_wakeup();
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.check_at
    }

    /// The CPUs of each rank that the rule has parked.
    pub(super) fn free_cpus(&self) -> impl Iterator<Item = &Vec<usize>> + Clone {
        let parked =
            self.monitored.cpus.iter().enumerate().filter(|(rank, _)| self.rule.is_parked(*rank));
        parked.map(|(_, cpus)| cpus)
    }

    /// Wakes every rank, and keeps the monitors and what the rule has learnt for the job's next turn.
    pub(super) fn pause(
        &mut self,
        freeze_states: &mut BTreeMap<FreezeUnit, FreezeState>,
    ) -> io::Result<()> {
        self.check_at = None;
        self.rule.pause();
        self.timed_parks.iter_mut().for_each(TimedParks::pause);
        self.apply(false, freeze_states, &mut ParkCounters::default())
    }

    /// Reads the ranks' call states, and parks and wakes them. Idempotent.
    pub(super) fn step(
        &mut self,
        now: Time,
        freeze_states: &mut BTreeMap<FreezeUnit, FreezeState>,
        counters: &mut ParkCounters,
    ) -> io::Result<()> {
        if now >= self.read_traffic_at {
            self.read_traffic_at = now + TRAFFIC_INTERVAL;
            let traffic = Vec::from_iter(self.monitored.monitors.iter().map(RankMonitor::traffic));
            self.rule.neighbours = Neighbours::from_traffic(&traffic);
            let cpus_of = |unit: &FreezeUnit| match *unit {
                FreezeUnit::Process(pid) => affinity::get(pid).unwrap_or_default(),
                FreezeUnit::Rest => Vec::new(),
            };
            self.monitored.cpus = self.monitored.units.iter().map(cpus_of).collect();
        }
        self.monitored.refresh(&self.rule);
        for _ in 0..MAX_CHECKS {
            let decision = self.rule.check(now, &self.monitored);
            let timed_parks = self
                .timed_parks
                .as_mut()
                .map(|timed_parks| timed_parks.check(now, &self.monitored.states));
            let (is_timed_park, timed_check_at) = timed_parks.unwrap_or_default();
            // During a timed park every rank is frozen, so the rule has nothing to check.
            let check_at = decision.check_at.filter(|_| !is_timed_park);
            self.check_at = check_at.into_iter().chain(timed_check_at).min();
            counters.missed_deadlines += decision.missed_deadlines;
            self.apply(is_timed_park, freeze_states, counters)?;
            if !self.monitored.refresh(&self.rule) {
                break;
            }
        }
        Ok(())
    }

    fn apply(
        &self,
        is_timed_park: bool,
        freeze_states: &mut BTreeMap<FreezeUnit, FreezeState>,
        counters: &mut ParkCounters,
    ) -> io::Result<()> {
        for (rank, (unit, monitor)) in
            self.monitored.units.iter().zip(&self.monitored.monitors).enumerate()
        {
            monitor.arm(self.rule.wake_on(rank));
            let parked = is_timed_park || self.rule.is_parked(rank);
            let Some(state) = freeze_states
                .get_mut(unit)
                .filter(|state| state.holds(FreezeReason::Park) != parked)
            else {
                continue;
            };
            if parked {
                state.hold(FreezeReason::Park, None)?;
                counters.parks += 1;
            } else {
                state.release(FreezeReason::Park)?;
            }
            monitor.set_parked(parked);
        }
        Ok(())
    }
}

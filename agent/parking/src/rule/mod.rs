//! Decides which waiting ranks of one job are parked.
//!
//! A waiting rank can make progress only when a rank that it waits for does something in MPI. Those
//! are its *neighbours*: all ranks for a collective, and else the ranks that it exchanges messages
//! with. A neighbour is *awaited* while it computes and has made no call since the wait began.
//!
//! A rank that has waited for a moment is parked. In a collective, and in an exchange that has
//! proved to need every neighbour, it is woken when nobody is awaited any more. In any other wait it
//! is woken by each call of a neighbour. All ranks are woken when none computes.

mod early_wake;
mod rank;

use std::time::Duration;

use lockstep_abi::{CallKind, CallState};
use lockstep_model::Time;

use self::rank::{FollowedRank, MIN_GRACE, Park, RankChange, SETTLING, WAITING_KINDS, Wait};
pub(crate) use self::rank::{MAX_PARK, waits};
use crate::neighbours::Neighbours;

/// The bounds of the time between checks while a waiting rank cannot be parked yet.
const MIN_RECHECK: Duration = Duration::from_micros(250);
const MAX_RECHECK: Duration = Duration::from_millis(4);
/// The most time between checks of a rank that keeps calling.
const MAX_BUSY_RECHECK: Duration = Duration::from_millis(1);

/// The rule's view of the ranks, which it identifies by index.
pub trait RankStates {
    /// What each rank is doing.
    fn states(&self) -> &[CallState];
    /// How long ago the rank began its latest call.
    fn call_age(&self, rank: usize) -> Duration;
    /// A counter that changes whenever the rank is given a CPU. Reading it costs a system call.
    fn dispatches(&self, rank: usize) -> Option<u64>;
}

/// The result of one check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ParkingDecision {
    /// When to check again if no wake-up comes first.
    pub check_at: Option<Time>,
    /// How many parks have just timed out.
    pub missed_deadlines: u64,
}

/// What all ranks together have done, for the waits in which any rank can be a neighbour.
#[derive(Clone, Copy)]
struct JobActivity {
    /// When the latest call began, if any has since the last check.
    called_at: Option<Time>,
    /// The earliest `called_at` and `changed_at` of the ranks that compute, if any does.
    computing_since: Option<[Time; 2]>,
    must_all_run: bool,
}

/// The parks of one job's ranks on one node.
pub struct ParkingRule {
    ranks: Vec<FollowedRank>,
    changes: Vec<RankChange>,
    /// Replace it when the ranks' traffic has changed.
    pub neighbours: Neighbours,
    /// Set it if the job's speed matters more than the time that others get.
    pub wakes_early: bool,
    /// Whether the job also has ranks on other nodes, whose calls cause no wake-up here.
    is_spread: bool,
    checked_at: Time,
    wake_on: Vec<&'static [CallKind]>,
    /// Whether a collective is taken to need all ranks. The first park that delays one ends that.
    trusts_collectives: bool,
}

impl ParkingRule {
    /// A rule for this many ranks, none of which is parked.
    pub fn new(ranks: usize, is_spread: bool, now: Time) -> Self {
        Self {
            ranks: vec![FollowedRank::new(now); ranks],
            changes: vec![RankChange::default(); ranks],
            neighbours: Neighbours::default(),
            wakes_early: false,
            is_spread,
            checked_at: now,
            wake_on: vec![&[]; ranks],
            trusts_collectives: true,
        }
    }

    /// Whether the rank should be frozen, as of the last check.
    pub fn is_parked(&self, rank: usize) -> bool {
        self.ranks[rank].park().is_some()
    }

    /// The kinds of call whose start in this rank must cause the next check.
    pub fn wake_on(&self, rank: usize) -> &'static [CallKind] {
        self.wake_on[rank]
    }

    /// Ends every park and every wait, and keeps what has been learnt.
    pub fn pause(&mut self) {
        for rank in &mut self.ranks {
            (rank.wait, rank.is_polling, rank.seen.inside) = (None, false, None);
        }
        self.wake_on.fill(&[]);
    }

    /// Takes in the ranks' states, and decides which are parked.
    pub fn check(&mut self, now: Time, ranks: &impl RankStates) -> ParkingDecision {
        let job = self.record(now, ranks);
        let parked_before = self.parked_count();
        let mut decision = ParkingDecision::default();
        for index in 0..self.ranks.len() {
            decision.missed_deadlines += u64::from(self.wake_if_due(index, now, job, ranks));
        }
        let has_woken = self.parked_count() < parked_before;
        let mut check_at = Vec::new();
        for index in 0..self.ranks.len() {
            check_at.extend(self.park_if_quiet(index, now, job, ranks));
        }
        let deadlines = self.ranks.iter().filter_map(|it| Some(it.park()?.at + it.timeout));
        let early_ends = self.ranks.iter().filter_map(|it| it.park()?.ends_early_at);
        check_at.extend(deadlines.chain(early_ends).min());
        check_at.extend(self.choose_wakeups(now, has_woken));
        ParkingDecision { check_at: check_at.into_iter().min(), ..decision }
    }

    fn parked_count(&self) -> usize {
        self.ranks.iter().filter(|it| it.park().is_some()).count()
    }

    fn record(&mut self, now: Time, ranks: &impl RankStates) -> JobActivity {
        let then = std::mem::replace(&mut self.checked_at, now);
        for (index, &state) in ranks.states().iter().enumerate() {
            self.changes[index] =
                self.ranks[index].record(state, || ranks.call_age(index), [then, now]);
        }
        let computing = || self.ranks.iter().filter(|it| it.wait.is_none());
        let [called_at, changed_at] =
            [computing().map(|it| it.called_at).min(), computing().map(|it| it.changed_at).min()];
        let job = JobActivity {
            called_at: (0..self.ranks.len()).filter_map(|it| self.new_call(it)).max(),
            computing_since: called_at.zip(changed_at).map(Into::into),
            must_all_run: called_at.is_none() || self.ranks.iter().any(FollowedRank::needs_all),
        };
        for index in 0..self.ranks.len() {
            if let Some(ended) = self.changes[index].ended.filter(|it| it.wakes > 0) {
                self.learn(index, &ended);
            }
        }
        let is_with_first = |it: &FollowedRank| it.seen.inside == self.ranks[0].seen.inside;
        if self.ranks.iter().all(|it| it.synchronises() && is_with_first(it)) {
            for wait in self.ranks.iter_mut().flat_map(|it| &mut it.wait) {
                wait.is_completing = true;
            }
        }
        job
    }

    /// Learns from a wait that has ended after a park.
    fn learn(&mut self, index: usize, ended: &Wait) {
        let neighbours = self.neighbours_in(index, ended);
        let is_computing = |it: &FollowedRank| it.wait.is_none() && it.changed_at < ended.began;
        let was_helped = |it: usize| it != index && self.changes[it].has_called;
        let was_helped = match neighbours {
            Some(neighbours) => neighbours.iter().copied().any(was_helped),
            None => (0..self.ranks.len()).any(was_helped),
        };
        if ended.is_overdue && !was_helped {
            self.ranks[index].learn_from_delay();
            self.trusts_collectives &= !ended.is_collective;
        } else if let Some(neighbours) = neighbours {
            let was_whole = !neighbours.iter().any(|&it| is_computing(&self.ranks[it]));
            self.ranks[index].learn_from_end(was_whole);
        }
    }

    /// The neighbours of a waiting rank. `None` stands for all ranks.
    fn neighbours_in(&self, index: usize, wait: &Wait) -> Option<&[usize]> {
        self.neighbours.of(index).filter(|_| !wait.is_collective)
    }

    /// When the rank's latest call began, if that was since the last check.
    fn new_call(&self, index: usize) -> Option<Time> {
        self.changes[index].has_called.then_some(self.ranks[index].called_at)
    }

    fn neighbours_new_call(&self, index: usize, wait: &Wait, job: JobActivity) -> Option<Time> {
        let latest = job.called_at?;
        let of_all = |all: &[usize]| all.iter().filter_map(|&it| self.new_call(it)).max();
        self.neighbours_in(index, wait).map_or(Some(latest), of_all)
    }

    fn awaits_somebody(&self, index: usize, wait: &Wait, job: JobActivity) -> bool {
        let Some([called_at, changed_at]) = job.computing_since else { return false };
        let is_awaited = |it: &FollowedRank| it.wait.is_none() && it.changed_at < wait.began;
        match self.neighbours_in(index, wait) {
            Some(neighbours) => neighbours.iter().any(|&it| is_awaited(&self.ranks[it])),
            // No rank can have passed such a collective, so it does not matter when it left MPI.
            None if self.ranks[index].synchronises() => called_at < wait.awake_since,
            None => changed_at < wait.began,
        }
    }

    /// Whether the wait may be for a rank of another node. It is then safe to park only while a
    /// rank of this node is awaited too.
    fn may_wait_for_remote(&self, index: usize, wait: &Wait) -> bool {
        if wait.is_collective { self.is_spread } else { self.neighbours.has_remote(index) }
    }

    /// Whether a park would now last until nobody is awaited.
    fn would_await_all(&self, index: usize, wait: &Wait, job: JobActivity) -> bool {
        let needs_all = match wait.is_collective {
            true => self.trusts_collectives,
            false => self.ranks[index].waits_for_all(),
        };
        needs_all && self.awaits_somebody(index, wait, job)
    }

    /// Returns whether the rank's park has timed out.
    fn wake_if_due(
        &mut self,
        index: usize,
        now: Time,
        job: JobActivity,
        ranks: &impl RankStates,
    ) -> bool {
        let Some(mut wait) = self.ranks[index].wait else { return false };
        let called_at = self.neighbours_new_call(index, &wait, job);
        let has_called = called_at.is_some();
        let Some(park) = wait.park else {
            wait.is_overdue &= !has_called;
            if let Some(at) = called_at.filter(|_| !self.would_await_all(index, &wait, job)) {
                wait.quiet_since = wait.quiet_since.max(at);
            }
            self.ranks[index].wait = Some(wait);
            return false;
        };
        let is_needed = job.must_all_run
            || if park.awaits_all { !self.awaits_somebody(index, &wait, job) } else { has_called };
        let is_overdue = !is_needed && now >= park.at + self.ranks[index].timeout;
        if is_needed || is_overdue {
            // A rank whose collective is complete is not parked again, whether it has run or not.
            let dispatches = if wait.is_completing { None } else { ranks.dispatches(index) };
            self.ranks[index].wake(now, is_overdue, dispatches);
        } else if park.ends_early_at.is_some_and(|at| at <= now) {
            self.ranks[index].wake_early(now, ranks.dispatches(index));
        }
        if is_needed && self.wakes_early {
            self.ranks[index].early_wake.on_needed(now.since(wait.began));
        }
        is_overdue
    }

    /// Parks a waiting rank whose grace period is over. Otherwise returns when to check it again.
    fn park_if_quiet(
        &mut self,
        index: usize,
        now: Time,
        job: JobActivity,
        ranks: &impl RankStates,
    ) -> Option<Time> {
        let rank = &self.ranks[index];
        let mut wait = rank.wait.filter(|it| it.park.is_none() && !it.is_completing)?;
        let recheck = now + now.since(wait.awake_since).clamp(MIN_RECHECK, MAX_RECHECK);
        let is_unsafe =
            self.may_wait_for_remote(index, &wait) && !self.awaits_somebody(index, &wait, job);
        if job.must_all_run || is_unsafe {
            return Some(recheck);
        }
        let quiet_at = rank.quiet_at(&wait).max(wait.rests_until.unwrap_or_default());
        if now < quiet_at {
            return Some(quiet_at);
        }
        let awaits_all = self.would_await_all(index, &wait, job);
        if let Some(before) = wait.woken_at {
            // A woken rank may still be waiting for a CPU. Its grace period starts once it has run.
            if ranks.dispatches(index) == Some(before) {
                return Some(recheck);
            }
            (wait.woken_at, wait.quiet_since) = (None, now);
        } else if !awaits_all && !wait.has_asked && self.wake_sleepers(index, &wait, now, ranks) {
            (wait.has_asked, wait.quiet_since) = (true, now);
        } else {
            let early_at = wait.began + self.ranks[index].early_wake.after();
            let is_ahead = wait.rests_until.is_none() && early_at > now + MIN_GRACE;
            wait.park =
                Some(Park { at: now, awaits_all, ends_early_at: is_ahead.then_some(early_at) });
        }
        self.ranks[index].wait = Some(wait);
        wait.park.is_none().then(|| self.ranks[index].quiet_at(&wait))
    }

    /// Wakes the neighbours that have slept through the start of this wait: a large message moves
    /// only while both its ends run. Returns whether there were any.
    fn wake_sleepers(
        &mut self,
        index: usize,
        wait: &Wait,
        now: Time,
        ranks: &impl RankStates,
    ) -> bool {
        let has_slept = |&it: &usize| self.ranks[it].park().is_some_and(|it| it.at <= wait.began);
        let sleepers: Vec<usize> = match self.neighbours_in(index, wait) {
            Some(neighbours) => neighbours.iter().copied().filter(has_slept).collect(),
            None => (0..self.ranks.len()).filter(has_slept).collect(),
        };
        for &sleeper in &sleepers {
            self.ranks[sleeper].wake(now, false, ranks.dispatches(sleeper));
        }
        !sleepers.is_empty()
    }

    /// Chooses the calls that cause a check. A rank that has just called is checked by timer
    /// instead, so that a burst of calls is one wake-up. Returns when the first timer is due.
    fn choose_wakeups(&mut self, now: Time, has_woken: bool) -> Option<Time> {
        let any_parked = self.parked_count() > 0;
        let rests_until =
            self.ranks.iter().filter_map(|it| it.wait?.rests_until).filter(|&it| it > now).min();
        if rests_until.is_some() && !any_parked {
            // A check in the middle of the exchange would hold it up.
            self.wake_on.fill(&[]);
            return rests_until;
        }
        let least = if has_woken { SETTLING } else { MIN_GRACE * 3 / 2 };
        let mut check_at = None::<Time>;
        for (index, (rank, change)) in self.ranks.iter().zip(&self.changes).enumerate() {
            let is_completing = rank.wait.is_some_and(|it| it.is_completing);
            let is_calling = change.has_called && now.since(rank.called_at) < MIN_GRACE;
            let is_busy = (is_calling || change.has_polled) && !is_completing;
            self.wake_on[index] = match (rank.is_polling, is_busy, any_parked) {
                (true, ..) => &ALL_BUT_POLLS,
                (_, true, _) => &[],
                (.., true) => &CallKind::COUNTED,
                _ => &WAITING_KINDS,
            };
            if is_busy && !rank.is_polling {
                let busy_for =
                    if change.has_called { now.since(rank.busy_since) } else { MIN_GRACE };
                let at = now + (busy_for / 2).clamp(least, MAX_BUSY_RECHECK);
                check_at = Some(check_at.map_or(at, |it| it.min(at)));
            }
        }
        check_at
    }
}

const ALL_BUT_POLLS: [CallKind; 9] = {
    use CallKind::*;
    [Send, Receive, Post, Wait, Collective, PostCollective, OneSided, Io, Setup]
};

#[cfg(test)]
mod tests;

//! Decides which waiting ranks of one job are parked. Pure.
//!
//! A waiting rank can make progress only when a peer does something in MPI. So while some rank
//! computes and no call has begun for a moment, the waiting ranks are parked. Any call that a peer
//! begins wakes them. This needs no knowledge of which rank waits for which.

use std::time::Duration;

use lockstep_abi::{CallKind, Function};
use lockstep_model::Time;
use lockstep_observe::CallState;

/// The grace period: how long a rank runs in a call before it is parked. It is enough to send the
/// rank's part of an exchange.
const MIN_GRACE: Duration = Duration::from_micros(60);
/// Parks that delayed a call raise the grace period up to this, which practically ends parking.
const MAX_GRACE: Duration = Duration::from_millis(100);
/// The bounds of a park's timeout.
const MIN_PARK: Duration = Duration::from_millis(4);
pub(super) const MAX_PARK: Duration = Duration::from_millis(100);
/// The bounds of the time between checks while no rank can be parked yet.
const MIN_RECHECK: Duration = Duration::from_micros(150);
const MAX_RECHECK: Duration = Duration::from_millis(4);

/// The calls in which a rank can be parked.
const WAITING_KINDS: [CallKind; 4] =
    [CallKind::Send, CallKind::Receive, CallKind::Wait, CallKind::Collective];

/// The rule's view of the ranks, which it identifies by index.
pub(super) trait RankStates {
    fn states(&self) -> &[CallState];
    /// A counter that changes whenever the rank is scheduled on a CPU. Reading it costs a system
    /// call.
    fn dispatches(&self, rank: usize) -> Option<u64>;
}

#[derive(Clone, Debug, Default)]
struct RankParkState {
    seen: CallState,
    is_parked: bool,
    /// The rank's dispatch count when its park ended. Cleared once the rank is known to have run
    /// since.
    woken_at: Option<u64>,
    /// Whether the rank's current call can complete without any further rank entering it.
    is_completing: bool,
}

/// The result of one check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ParkingDecision {
    /// When to check again if no wake-up comes first.
    pub(super) check_at: Option<Time>,
    /// The kinds of call whose start must wake the time slicer.
    pub(super) wake_on: &'static [CallKind],
    pub(super) missed_deadline: bool,
}

#[derive(Debug)]
pub(super) struct ParkingRule {
    ranks: Vec<RankParkState>,
    grace: Duration,
    /// When a call last began, or a woken rank was first seen to have run.
    last_activity: Time,
    /// When the current parks began.
    parked_at: Time,
    timeout: Duration,
    /// Whether parks have timed out, and no call has begun since.
    is_overdue: bool,
    /// Whether ranks in the same synchronising collective are assumed to use the same communicator.
    /// The first park that delays a call ends this assumption.
    trusts_collectives: bool,
}

pub(super) fn waits(function: Function) -> bool {
    WAITING_KINDS.contains(&function.kind())
}

impl ParkingRule {
    pub(super) fn new(ranks: usize, now: Time) -> Self {
        Self {
            ranks: vec![RankParkState::default(); ranks],
            grace: MIN_GRACE,
            last_activity: now,
            parked_at: now,
            timeout: MAX_PARK / 4,
            is_overdue: false,
            trusts_collectives: true,
        }
    }

    pub(super) fn is_parked(&self, rank: usize) -> bool {
        self.ranks[rank].is_parked
    }

    fn any_parked(&self) -> bool {
        self.ranks.iter().any(|rank| rank.is_parked)
    }

    pub(super) fn check(&mut self, now: Time, ranks: &impl RankStates) -> ParkingDecision {
        let parked_are_needed = self.record(now, ranks.states());
        let all_inside = self.ranks.iter().all(|rank| rank.seen.inside.is_some());
        let is_clear = self.ranks.iter().all(|rank| rank.seen.is_clear);

        let mut missed_deadline = false;
        if self.any_parked() {
            if parked_are_needed || all_inside || !is_clear {
                self.timeout = (now.since(self.parked_at) * 2)
                    .max(self.timeout * 7 / 8)
                    .clamp(MIN_PARK, MAX_PARK);
                self.grace = (self.grace * 15 / 16).max(MIN_GRACE);
                self.wake(now, ranks);
            } else if now >= self.parked_at + self.timeout {
                (missed_deadline, self.is_overdue) = (true, true);
                self.timeout = (self.timeout * 2).min(MAX_PARK);
                self.wake(now, ranks);
            }
        }
        if !is_clear {
            return ParkingDecision {
                check_at: Some(now + MAX_PARK),
                wake_on: &[],
                missed_deadline,
            };
        }
        if all_inside && self.share_a_collective(self.ranks.iter().map(|rank| rank.seen)) {
            for rank in &mut self.ranks {
                rank.is_completing = true;
            }
        }
        let check_at = self.park_if_quiet(now, ranks, all_inside);
        let deadline = self.any_parked().then(|| self.parked_at + self.timeout);
        let wake_on: &[CallKind] = match check_at {
            _ if deadline.is_some() => &CallKind::COUNTED,
            // The next check is so near that a wake-up would cost a rank more CPU time than it
            // gains.
            Some(at) if at <= now + MIN_RECHECK => &[],
            _ => &WAITING_KINDS,
        };
        ParkingDecision {
            check_at: check_at.into_iter().chain(deadline).min(),
            wake_on,
            missed_deadline,
        }
    }

    /// Records the ranks' new call states. Returns whether something happened that a parked rank
    /// may be needed for.
    fn record(&mut self, now: Time, states: &[CallState]) -> bool {
        let began =
            |(rank, call): (&RankParkState, &CallState)| call.calls.wrapping_sub(rank.seen.calls);
        let pairs = || self.ranks.iter().zip(states);
        let went_on = |(rank, call): (&RankParkState, &CallState)| {
            rank.seen.inside.is_some() && rank.seen != *call
        };
        let computing_rank_called =
            pairs().any(|pair| pair.0.seen.inside.is_none() && began(pair) > 0);
        let any_began = pairs().any(|pair| began(pair) > 0);
        // A rank that only joins the parked ranks' collective cannot complete it while other ranks
        // still compute.
        let only_joins_collective = self.trusts_collectives
            && pairs().all(|pair| began(pair) == 0 || began(pair) == 1 && pair.1.inside.is_some())
            && self.share_a_collective(states.iter().copied().filter(|call| call.inside.is_some()));

        // A call that ends as soon as its rank runs again, with no peer's help, was not waiting:
        // the park delayed it. So park more cautiously.
        if self.is_overdue && !computing_rank_called && pairs().any(went_on) {
            self.grace = (self.grace * 4).min(MAX_GRACE);
            self.timeout = MIN_PARK;
            self.trusts_collectives = false;
            self.is_overdue = false;
        }
        if any_began {
            (self.last_activity, self.is_overdue) = (now, false);
        }
        let mut has_moved_on = false;
        for (rank, &call) in
            self.ranks.iter_mut().zip(states).filter(|(rank, call)| rank.seen != **call)
        {
            // A freeze takes a moment to act, so a parked rank's call may have ended anyway.
            has_moved_on |= rank.is_parked;
            *rank =
                RankParkState { seen: call, is_parked: rank.is_parked, ..RankParkState::default() };
        }
        has_moved_on || any_began && !only_joins_collective
    }

    fn share_a_collective(&self, mut states: impl Iterator<Item = CallState>) -> bool {
        let first = states.next().and_then(|call| call.inside);
        first.is_some_and(Function::synchronises) && states.all(|call| call.inside == first)
    }

    fn wake(&mut self, now: Time, ranks: &impl RankStates) {
        for (index, rank) in self.ranks.iter_mut().enumerate().filter(|(_, rank)| rank.is_parked) {
            (rank.is_parked, rank.woken_at) = (false, ranks.dispatches(index));
        }
        self.last_activity = now;
    }

    /// Parks every waiting rank if MPI has been quiet for the grace period. Otherwise returns when
    /// to check again, if parking can become possible without a new call.
    fn park_if_quiet(
        &mut self,
        now: Time,
        ranks: &impl RankStates,
        all_inside: bool,
    ) -> Option<Time> {
        let is_awake_inside = |rank: &RankParkState| rank.seen.inside.is_some() && !rank.is_parked;
        if !self.ranks.iter().any(is_awake_inside) {
            // Right after a call, check once more by timer, so that a burst of short calls does not
            // cause a wake-up for each.
            return (now == self.last_activity).then(|| now + MIN_GRACE);
        }
        let recheck = now + now.since(self.last_activity).clamp(MIN_RECHECK, MAX_RECHECK);
        let is_working = |rank: &RankParkState| {
            rank.is_completing || rank.seen.inside.is_some_and(|function| !waits(function))
        };
        if all_inside || self.ranks.iter().any(is_working) {
            return Some(recheck);
        }
        if now < self.last_activity + self.grace {
            return Some(self.last_activity + self.grace);
        }
        // A woken rank may still be waiting for a CPU. Its grace period starts once it has run.
        let mut woken = self
            .ranks
            .iter_mut()
            .enumerate()
            .filter(|(_, rank)| rank.woken_at.is_some())
            .peekable();
        if woken.peek().is_some() {
            for (index, rank) in woken {
                if rank
                    .woken_at
                    .take_if(|before| ranks.dispatches(index) != Some(*before))
                    .is_some()
                {
                    self.last_activity = now;
                }
            }
            return Some(if self.last_activity == now { now + self.grace } else { recheck });
        }
        if !self.any_parked() {
            self.parked_at = now;
        }
        for rank in &mut self.ranks {
            rank.is_parked = rank.seen.inside.is_some();
        }
        None
    }
}

#[cfg(test)]
mod tests;

//! What the rule knows of one rank, and what it learns from each of the rank's waits.

use std::time::Duration;

use lockstep_abi::{CallKind, CallState, Function};
use lockstep_model::Time;

use super::early_wake::EarlyWake;

/// The grace period: how long a rank runs in a call before it is parked. It is enough to send the
/// rank's part of an exchange.
pub(super) const MIN_GRACE: Duration = Duration::from_micros(40);
/// The time that a woken rank and its waker get for their exchange before they are checked again.
pub(super) const SETTLING: Duration = Duration::from_micros(200);
/// Parks that delayed a call raise the grace period up to this, which practically ends parking.
const MAX_GRACE: Duration = Duration::from_millis(100);
/// The bounds of a park's timeout.
const MIN_PARK: Duration = Duration::from_millis(4);
pub(crate) const MAX_PARK: Duration = Duration::from_millis(100);
/// A rank waits if it makes this many polls between two checks, and no other call.
const MIN_POLLS: u64 = 3;
/// After this many waits that lasted until their last neighbour had called, a rank sleeps through
/// the other neighbours' calls. It tests that again at the second number.
const WHOLE_WAITS: [u32; 2] = [3, 32];
/// The grace period doubles after each this many wake-ups that did not end the call.
const WAKES_PER_DOUBLING: u32 = 4;

/// The calls in which a rank can be parked. Polls count only in a row.
pub(super) const WAITING_KINDS: [CallKind; 5] =
    [CallKind::Send, CallKind::Receive, CallKind::Wait, CallKind::Collective, CallKind::Poll];

pub(crate) fn waits(function: Function) -> bool {
    WAITING_KINDS.contains(&function.kind())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Park {
    pub at: Time,
    /// Whether the park lasts until every awaited rank has called, and not just any neighbour.
    pub awaits_all: bool,
    /// When it ends in any case, so that the rank runs before it is needed.
    pub ends_early_at: Option<Time>,
}

/// One stay in a waiting call, or in a loop of polls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wait {
    pub began: Time,
    pub is_collective: bool,
    /// When the wait began, or its last park ended.
    pub awake_since: Time,
    /// The start of the grace period.
    pub quiet_since: Time,
    pub park: Option<Park>,
    /// The rank's dispatch count when its park ended, until the rank is known to have run since.
    pub woken_at: Option<u64>,
    pub wakes: u32,
    /// Whether the call can complete without any further rank entering it.
    pub is_completing: bool,
    /// Whether a park has timed out, and no neighbour has called since.
    pub is_overdue: bool,
    /// Whether the rank has had its neighbours woken, in case that it needs them.
    pub has_asked: bool,
    /// Until when the rank is left alone, after a park.
    pub rests_until: Option<Time>,
}

#[derive(Clone, Debug)]
pub(super) struct FollowedRank {
    pub seen: CallState,
    /// When the rank last began a call, and when it was last seen to have begun or ended one.
    pub called_at: Time,
    pub changed_at: Time,
    /// Since when the rank has called in every check.
    pub busy_since: Time,
    was_calling: bool,
    pub wait: Option<Wait>,
    pub is_polling: bool,
    grace: Duration,
    pub timeout: Duration,
    whole_waits: u32,
    pub early_wake: EarlyWake,
}

/// What a rank has done between two checks.
#[derive(Clone, Copy, Default)]
pub(super) struct RankChange {
    /// Whether it has begun a call that another rank may have waited for.
    pub has_called: bool,
    pub has_polled: bool,
    pub ended: Option<Wait>,
}

impl FollowedRank {
    pub fn new(now: Time) -> Self {
        Self {
            seen: CallState::default(),
            called_at: now,
            changed_at: now,
            busy_since: now,
            was_calling: false,
            wait: None,
            is_polling: false,
            grace: MIN_GRACE,
            timeout: MAX_PARK / 4,
            whole_waits: 0,
            early_wake: EarlyWake::default(),
        }
    }

    pub fn park(&self) -> Option<Park> {
        self.wait?.park
    }

    /// Whether the rank is in a collective that no rank can leave before all have entered.
    pub fn synchronises(&self) -> bool {
        self.seen.inside.is_some_and(Function::synchronises)
    }

    /// Whether the rank is in a call that may need any other rank to make progress.
    pub fn needs_all(&self) -> bool {
        let kind = self.seen.inside.map(Function::kind);
        matches!(kind, Some(CallKind::OneSided | CallKind::Io | CallKind::Setup))
    }

    /// Takes in the rank's state at the check `now`. The one before was at `then`.
    pub fn record(
        &mut self,
        state: CallState,
        call_age: impl Fn() -> Duration,
        [then, now]: [Time; 2],
    ) -> RankChange {
        let before = std::mem::replace(&mut self.seen, state);
        let (has_begun, polls) =
            (state.calls != before.calls, state.polls.wrapping_sub(before.polls));
        // A rank that has had no CPU makes no polls, though it is still in its loop.
        let is_held = self.wait.is_some_and(|it| it.park.is_some() || it.woken_at.is_some());
        let is_polling = !has_begun
            && state.inside.is_none()
            && (polls >= MIN_POLLS || self.is_polling && is_held);
        let was_polling = std::mem::replace(&mut self.is_polling, is_polling);
        let has_called = has_begun || polls > 0 && !is_polling && !was_polling;
        let mut change = RankChange { has_called, has_polled: polls > 0, ended: None };
        if has_called {
            if !self.was_calling {
                self.busy_since = now;
            }
            self.called_at = Time(now.0.saturating_sub(call_age())).max(then);
        }
        self.was_calling = has_called;
        if has_called || state.inside != before.inside || is_polling != was_polling {
            let began = if is_polling {
                then
            } else if has_called {
                self.called_at
            } else {
                now
            };
            let is_collective = state.inside.is_some_and(|it| it.kind() == CallKind::Collective);
            let (awake_since, quiet_since) = (began, began);
            let wait = Wait { began, is_collective, awake_since, quiet_since, ..Wait::default() };
            let is_waiting = is_polling || state.inside.is_some_and(waits);
            change.ended = std::mem::replace(&mut self.wait, is_waiting.then_some(wait));
            self.changed_at = now;
        }
        // The polls may have ended long before this check, so only another can tell.
        if let Some(wait) = &mut self.wait
            && is_polling
            && now.since(then) > self.grace * 3
        {
            wait.quiet_since = now;
        }
        change
    }

    /// When the rank's grace period ends. It grows while neighbours keep calling, since each check
    /// and each wake-up costs CPU time.
    pub fn quiet_at(&self, wait: &Wait) -> Time {
        let grace = self.grace * (1 << (wait.wakes / WAKES_PER_DOUBLING).min(10));
        let grace = if wait.woken_at.is_some() { grace.max(SETTLING) } else { grace };
        wait.quiet_since + grace.max(wait.quiet_since.since(wait.awake_since) / 2).min(MAX_GRACE)
    }

    /// Whether the rank's waits for messages have proved to last until all neighbours have called.
    pub fn waits_for_all(&self) -> bool {
        self.whole_waits >= WHOLE_WAITS[0]
    }

    /// A wait with a park has ended, with or without a neighbour that had yet to call.
    pub fn learn_from_end(&mut self, was_whole: bool) {
        self.whole_waits = match self.whole_waits + 1 {
            _ if !was_whole => 0,
            count if count < WHOLE_WAITS[1] => count,
            _ => WHOLE_WAITS[0] - 1,
        };
    }

    /// A call has ended as soon as its rank ran again, with no peer's help. So it was not waiting,
    /// and the park delayed it.
    pub fn learn_from_delay(&mut self) {
        self.grace = (self.grace * 4).min(MAX_GRACE);
        (self.timeout, self.whole_waits) = (MIN_PARK, 0);
    }

    /// Ends the rank's park ahead of the moment at which it will probably be needed.
    pub fn wake_early(&mut self, now: Time, dispatches: Option<u64>) {
        self.wake(now, false, dispatches);
        if let Some(wait) = &mut self.wait {
            wait.rests_until = Some(now + self.early_wake.on_woken());
        }
    }

    /// Ends the rank's park, because it is needed or because the park `is_overdue`.
    pub fn wake(&mut self, now: Time, is_overdue: bool, dispatches: Option<u64>) {
        let Some(wait) = &mut self.wait else { return };
        let Some(park) = wait.park.take() else { return };
        let timeout = if is_overdue { self.timeout } else { now.since(park.at) } * 2;
        self.timeout = timeout.max(self.timeout * 7 / 8).clamp(MIN_PARK, MAX_PARK);
        if !is_overdue {
            self.grace = (self.grace * 15 / 16).max(MIN_GRACE);
        }
        let (awake_since, quiet_since, wakes) = (now, now, wait.wakes + 1);
        // A collective that is completing needs no further check.
        let rests_until = (!wait.is_completing).then_some(now + SETTLING);
        *wait = Wait {
            awake_since,
            quiet_since,
            wakes,
            woken_at: dispatches,
            is_overdue,
            rests_until,
            ..*wait
        };
    }
}

//! Parking: freezes a job's waiting ranks individually, so that other jobs get the CPU time that
//! those ranks would spend spinning.

mod rule;
mod timed_park;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;

use lockstep_model::Time;
use lockstep_observe::{Glimpse, RankClock, Watch};

use self::rule::{Ranks, Rule};
use self::timed_park::Naps;
use super::eligibility::Part;
use super::freeze_state::{FreezeState, Reason};

/// A call can begin before its wake-up is armed, so each check is followed by another until nothing
/// has changed. This limit keeps busy ranks from holding up the thread.
const MOST_LOOKS: usize = 3;

/// Parking counts over all jobs.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) parks: u64,
    pub(super) missed_deadlines: u64,
}

struct Watched {
    parts: Vec<Part>,
    watches: Vec<Watch>,
    glimpses: Vec<Glimpse>,
}

impl Watched {
    /// Reads every rank's call state. Returns whether any rank has begun a call since the last
    /// read, or a parked rank's state has changed.
    fn refresh(&mut self, rule: &Rule) -> bool {
        let mut is_news = false;
        for (rank, (glimpse, watch)) in self.glimpses.iter_mut().zip(&self.watches).enumerate() {
            let before = std::mem::replace(glimpse, watch.glimpse());
            is_news |= before.calls != glimpse.calls || rule.is_parked(rank) && before != *glimpse;
        }
        is_news
    }
}

impl Ranks for Watched {
    fn glimpses(&self) -> &[Glimpse] {
        &self.glimpses
    }

    fn dispatches(&self, rank: usize) -> Option<u64> {
        self.watches[rank].dispatches()
    }
}

pub(super) struct Parking {
    watched: Watched,
    rule: Rule,
    /// Present if the job also runs on other nodes.
    naps: Option<Naps>,
    look_at: Option<Time>,
}

impl Parking {
    pub(super) fn start(
        now: Time,
        clocks: &BTreeMap<Part, RankClock>,
        is_spread: bool,
    ) -> io::Result<Self> {
        let ranks = clocks.iter().filter_map(|(&part, clock)| match part {
            Part::Process(pid) => Some(Watch::new(pid, clock).map(|watch| (part, watch))),
            Part::Rest => None,
        });
        let (parts, watches): (Vec<_>, Vec<_>) = ranks.collect::<io::Result<_>>()?;
        let glimpses = vec![Glimpse::default(); parts.len()];
        Ok(Self {
            rule: Rule::new(parts.len(), now),
            watched: Watched { parts, watches, glimpses },
            naps: is_spread.then(Naps::default),
            look_at: None,
        })
    }

    pub(super) fn bells(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watched.watches.iter().filter_map(Watch::bell)
    }

    /// Clears pending wake-ups. Call it for every job before the first [`step`](Self::step), since
    /// jobs can share a wake-up ring.
    pub(super) fn silence(&self) {
        self.watched.watches.iter().for_each(Watch::silence);
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.look_at
    }

    /// Reads the ranks' call states, and parks and wakes them. Idempotent.
    pub(super) fn step(
        &mut self,
        now: Time,
        latches: &mut BTreeMap<Part, FreezeState>,
        counters: &mut Counters,
    ) -> io::Result<()> {
        self.watched.refresh(&self.rule);
        for _ in 0..MOST_LOOKS {
            let outcome = self.rule.look(now, &self.watched);
            let naps = self.naps.as_mut().map(|naps| naps.look(now, &self.watched.glimpses));
            let (is_napping, nap_look_at) = naps.unwrap_or_default();
            // During a timed park every rank is frozen, so the rule has nothing to check.
            let look_at = outcome.look_at.filter(|_| !is_napping);
            self.look_at = look_at.into_iter().chain(nap_look_at).min();
            counters.missed_deadlines += u64::from(outcome.missed_deadline);
            self.apply(is_napping, latches, counters)?;
            self.watched.watches.iter().for_each(|watch| watch.arm(outcome.bells));
            if outcome.bells.is_empty() || !self.watched.refresh(&self.rule) {
                break;
            }
        }
        Ok(())
    }

    fn apply(
        &self,
        is_napping: bool,
        latches: &mut BTreeMap<Part, FreezeState>,
        counters: &mut Counters,
    ) -> io::Result<()> {
        for (rank, (part, watch)) in
            self.watched.parts.iter().zip(&self.watched.watches).enumerate()
        {
            let parked = is_napping || self.rule.is_parked(rank);
            let Some(latch) =
                latches.get_mut(part).filter(|latch| latch.holds(Reason::Park) != parked)
            else {
                continue;
            };
            if parked {
                latch.hold(Reason::Park, None)?;
                counters.parks += 1;
            } else {
                latch.release(Reason::Park)?;
            }
            watch.set_parked(parked);
        }
        Ok(())
    }
}

//! The wait-for graph of one MPI world, and the search for ranks that can never be released.
//!
//! Anything unknown is assumed to help the job: a rank whose peer is unknown, or that was not
//! inspected, may still release any other rank. So a deadlock that is found is certain.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::inspection::{
    Collective, Communicator, PeerAndTag, RankInspection, Wait, WaitPeer, WaitState,
};

/// A blocked call is assumed to be still moving data until it has had time to do so at this rate.
const SLOWEST_BYTES_PER_S: f64 = 50e6;
/// The time allowed for moving the data of a call whose size is not known.
const UNSIZED_GRACE_S: f64 = 10.0;

/// What kind of deadlock it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum DeadlockCause {
    /// Each of these ranks waits for the next, and the last for the first.
    Cycle {
        /// In that order.
        ranks: Vec<u32>,
    },
    /// Ranks of one communicator are in different collectives, or name different roots.
    MismatchedCollectives,
    /// Ranks wait for one that has finalized or died.
    PeerGone,
    /// Ranks wait to receive from `MPI_ANY_SOURCE`, and no rank is left that could send.
    NoSender,
}

/// A world's ranks by number.
pub(super) type WorldRanks<'a> = BTreeMap<u32, &'a RankInspection>;

/// The ranks that can release a set of blocked ranks. All ranks in one collective share one `Need`,
/// which keeps the graph's size linear in the number of ranks.
#[derive(Default)]
struct Need {
    ranks: Vec<u32>,
    /// Whether all of `ranks` are needed, or any one is enough.
    takes_all: bool,
    waiters: Vec<u32>,
}

/// Blocked calls with the same key share a [`Need`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum NeedKey<'a> {
    Peers(Vec<u32>),
    Anyone(&'a Communicator),
    Collective(CollectiveId<'a>),
}

/// Identifies a collective by its communicator, its function and its root.
type CollectiveId<'a> = (&'a Communicator, &'a str, Option<u32>);

pub(super) struct WaitGraph<'a> {
    ranks: &'a WorldRanks<'a>,
    size: Option<u32>,
    needs: Vec<Need>,
    /// For each blocked rank whose peers are known, the index of its need in `needs`.
    need_of: BTreeMap<u32, usize>,
}

impl<'a> WaitGraph<'a> {
    pub fn new(ranks: &'a WorldRanks<'a>, size: Option<u32>) -> Self {
        let mut graph = Self { ranks, size, needs: Vec::new(), need_of: BTreeMap::new() };
        let mut waiters: BTreeMap<NeedKey, Vec<u32>> = BTreeMap::new();
        for &rank in ranks.values() {
            if let Some(key) = key(rank) {
                waiters.entry(key).or_default().push(rank.rank);
            }
        }
        for (key, waiters) in waiters {
            let Some(need) = graph.need(key, waiters) else { continue };
            graph.need_of.extend(need.waiters.iter().map(|&rank| (rank, graph.needs.len())));
            graph.needs.push(need);
        }
        graph
    }

    fn need(&self, key: NeedKey, waiters: Vec<u32>) -> Option<Need> {
        let (ranks, takes_all) = match key {
            NeedKey::Peers(peers) => (peers, false),
            NeedKey::Anyone(communicator) => (self.members(communicator)?, false),
            NeedKey::Collective(ours) => {
                let mut absent = self.members(ours.0)?;
                absent.retain(|rank| !self.ranks.get(rank).is_some_and(|it| may_be_in(it, ours)));
                let kind = self.wait(*waiters.first()?)?.collective;
                (absent, kind == Some(Collective::Synchronising))
            }
        };
        Some(Need { ranks, takes_all, waiters })
    }

    fn members(&self, communicator: &Communicator) -> Option<Vec<u32>> {
        match communicator {
            Communicator::World | Communicator::Everyone => Some((0..self.size?).collect()),
            Communicator::Members(members) => Some(members.clone()),
            Communicator::Unknown => None,
        }
    }

    fn wait(&self, rank: u32) -> Option<&'a Wait> {
        blocked(self.ranks.get(&rank)?)
    }

    fn has_left(&self, rank: u32) -> bool {
        let state = self.ranks.get(&rank).map(|rank| rank.state);
        matches!(state, Some(WaitState::Finalized | WaitState::Died))
    }

    /// The ranks that these ranks wait for directly, if that is known for each.
    pub fn needed_by(&self, ranks: &[u32]) -> Option<BTreeSet<u32>> {
        let needs: Option<BTreeSet<_>> = ranks.iter().map(|it| self.need_of.get(it)).collect();
        Some(needs?.into_iter().flat_map(|&need| self.needs[need].ranks.iter().copied()).collect())
    }

    /// As [`needed_by`](Self::needed_by), but `None` if no rank is waiting.
    pub fn awaited(&self, waiting: &[u32]) -> Option<BTreeSet<u32>> {
        self.needed_by(waiting).filter(|_| !waiting.is_empty())
    }

    /// Whether a blocked rank's call may end with no help from the ranks that it needs.
    fn may_end_by_itself(&self, rank: &RankInspection, wait: &Wait) -> bool {
        let Some(need) = self.need_of.get(&rank.rank).map(|&need| &self.needs[need]) else {
            return true;
        };
        let peers = if wait.collective.is_some() { need.waiters.len() } else { 1 };
        let transfer_s = |bytes| bytes as f64 * peers as f64 / SLOWEST_BYTES_PER_S;
        rank.has_other_threads
            || need.ranks.is_empty()
            || rank.for_s < wait.bytes.map_or(UNSIZED_GRACE_S, transfer_s)
    }

    /// The ranks at either end of a send that a blocked receive may match.
    fn matched(&self) -> impl Iterator<Item = u32> {
        let pair = |(&sender, rank): (&u32, &&'a RankInspection)| {
            let PeerAndTag { peer: WaitPeer::Rank(receiver), tag } = blocked(rank)?.to? else {
                return None;
            };
            let from = self.wait(receiver)?.from?;
            let is_from_another = matches!(from.peer, WaitPeer::Rank(other) if other != sender);
            let tags_differ = tag.zip(from.tag).is_some_and(|(sent, wanted)| sent != wanted);
            (!is_from_another && !tags_differ).then_some([sender, receiver])
        };
        self.ranks.iter().filter_map(pair).flatten()
    }

    /// The blocked ranks that stay blocked when every rank that can run has released all that it
    /// can.
    fn stuck(&self) -> BTreeSet<u32> {
        let is_held = |rank: &&&RankInspection| {
            blocked(rank).is_some_and(|wait| !self.may_end_by_itself(rank, wait))
        };
        let mut stuck: BTreeSet<u32> =
            self.ranks.values().filter(is_held).map(|r| r.rank).collect();
        for rank in self.matched() {
            stuck.remove(&rank);
        }

        let mut needed_for: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for (index, need) in self.needs.iter().enumerate() {
            for &rank in &need.ranks {
                needed_for.entry(rank).or_default().push(index);
            }
        }
        let mut missing: Vec<usize> =
            self.needs.iter().map(|it| if it.takes_all { it.ranks.len() } else { 1 }).collect();
        let is_free = |rank: &u32| !stuck.contains(rank) && !self.has_left(*rank);
        let mut free: Vec<u32> = needed_for.keys().copied().filter(is_free).collect();
        while let Some(rank) = free.pop() {
            for index in needed_for.remove(&rank).unwrap_or_default() {
                if missing[index] == 1 {
                    free.extend(self.needs[index].waiters.iter().filter(|it| stuck.remove(it)));
                }
                missing[index] = missing[index].saturating_sub(1);
            }
        }
        stuck
    }

    /// The kind of deadlock and the ranks that cause it, if there is a deadlock.
    pub fn deadlock(&self) -> Option<(DeadlockCause, Vec<u32>)> {
        let stuck: Vec<u32> = self.stuck().into_iter().collect();
        if stuck.is_empty() {
            return self.last_rank_waiting();
        }
        let mut gone: Vec<u32> = self.needed_by(&stuck)?.into_iter().collect();
        gone.retain(|&rank| self.has_left(rank));
        let mut collectives: BTreeMap<&Communicator, BTreeSet<CollectiveId>> = BTreeMap::new();
        for collective_id in stuck.iter().filter_map(|rank| collective_id(self.ranks.get(rank)?)) {
            collectives.entry(collective_id.0).or_default().insert(collective_id);
        }
        let clash = |them: &BTreeSet<CollectiveId>| {
            them.iter().any(|&a| them.iter().any(|&b| !agree(a, b)))
        };
        Some(if !gone.is_empty() {
            (DeadlockCause::PeerGone, gone)
        } else if collectives.values().any(clash) {
            (DeadlockCause::MismatchedCollectives, stuck)
        } else if let Some(ranks) = self.cycle(&stuck) {
            (DeadlockCause::Cycle { ranks: ranks.clone() }, ranks)
        } else {
            (DeadlockCause::NoSender, stuck)
        })
    }

    /// Finds the deadlock of a rank that has long been in `MPI_Wait*` while every other rank has
    /// left MPI. Its peer need not be known.
    fn last_rank_waiting(&self) -> Option<(DeadlockCause, Vec<u32>)> {
        let (gone, left): (Vec<u32>, Vec<u32>) = (0..self.size?).partition(|&it| self.has_left(it));
        let last = self.ranks.get(left.first().filter(|_| left.len() == 1)?)?;
        let is_waiting = last.function.as_ref().is_some_and(|name| name.starts_with("MPI_Wait"));
        let is_lost = blocked(last).is_some() && is_waiting && !last.has_other_threads;
        (is_lost && last.for_s >= UNSIZED_GRACE_S && !gone.is_empty())
            .then_some((DeadlockCause::PeerGone, gone))
    }

    /// Follows the waits from one stuck rank to the next until a rank repeats, and returns that
    /// cycle.
    fn cycle(&self, stuck: &[u32]) -> Option<Vec<u32>> {
        let is_open = |rank| self.wait(rank)?.from.filter(|from| from.peer == WaitPeer::Any);
        let is_link = |rank: &&u32| stuck.binary_search(rank).is_ok() && is_open(**rank).is_none();
        let (mut path, mut places) = (Vec::new(), BTreeMap::new());
        let mut rank = *stuck.iter().find(is_link)?;
        while !places.contains_key(&rank) {
            places.insert(rank, path.len());
            path.push(rank);
            rank = *self.needs[*self.need_of.get(&rank)?].ranks.iter().find(is_link)?;
        }
        Some(path.split_off(places[&rank]))
    }
}

fn blocked(rank: &RankInspection) -> Option<&Wait> {
    rank.wait.as_ref().filter(|_| rank.state == WaitState::Blocked)
}

fn collective_id(rank: &RankInspection) -> Option<CollectiveId<'_>> {
    let wait = blocked(rank).filter(|wait| wait.collective.is_some())?;
    Some((&wait.communicator, rank.function.as_deref()?.trim_end_matches("_c"), wait.root))
}

/// Whether two ranks may be in the same collective. An unknown communicator or root matches any.
fn agree(a: CollectiveId, b: CollectiveId) -> bool {
    let roots_differ = a.2.zip(b.2).is_some_and(|(a, b)| a != b);
    (a.0 == b.0 || [a.0, b.0].contains(&&Communicator::Unknown)) && a.1 == b.1 && !roots_differ
}

fn may_be_in(rank: &RankInspection, ours: CollectiveId) -> bool {
    collective_id(rank).is_some_and(|theirs| agree(theirs, ours))
}

fn key(rank: &RankInspection) -> Option<NeedKey<'_>> {
    let wait = blocked(rank)?;
    if let Some(collective_id) = collective_id(rank) {
        return Some(NeedKey::Collective(collective_id));
    }
    let mut peers = Vec::new();
    for envelope in wait.to.iter().chain(&wait.from) {
        match envelope.peer {
            WaitPeer::Rank(peer) => peers.push(peer),
            WaitPeer::Any => return Some(NeedKey::Anyone(&wait.communicator)),
            WaitPeer::Untranslated(_) | WaitPeer::Unknown => return None,
        }
    }
    peers.dedup();
    (!peers.is_empty()).then_some(NeedKey::Peers(peers))
}

//! Divides a job among the switches of a tree, so that each boundary between switches falls on a
//! multiple of the highest possible power of two.
//!
//! Ranks that are `s` apart cross a boundary only if it is not a multiple of `2s`, and a step costs
//! as much as its worst pair. So a single boundary at an odd rank makes every step as expensive as
//! the longest one.
//!
//! The *grain* is the power of two in whose multiples leaves give nodes. The *ceiling* is the
//! largest share of a leaf's nodes that may be communicating.

use std::cmp::{Ordering, Reverse};

use super::scorer::Scorer;
use crate::allocate::request::Take;
use crate::occupancy::LeafCounts;
use crate::topology::SwitchId;

/// The order in which a switch's children are asked for nodes.
#[derive(Clone, Copy)]
pub(super) enum Preference {
    /// The children whose use harms later jobs least come first.
    Sparing,
    /// The least contended children come first.
    Quiet,
    /// The children with the most free nodes come first.
    Roomy,
}

impl Preference {
    pub const ALL: [Self; 3] = [Self::Sparing, Self::Quiet, Self::Roomy];

    fn compare(self, a: &Offer, b: &Offer) -> Ordering {
        match self {
            Self::Sparing => a.harm.total_cmp(&b.harm).then(a.whole.cmp(&b.whole)),
            Self::Quiet => a.contention.total_cmp(&b.contention).then(b.whole.cmp(&a.whole)),
            Self::Roomy => b.whole.cmp(&a.whole).then(a.contention.total_cmp(&b.contention)),
        }
    }
}

/// The nodes that a branch can give, for one grain and one ceiling.
#[derive(Clone, Copy, Default)]
struct Offer {
    /// The nodes available in whole multiples of the grain.
    whole: u32,
    /// The largest remainder smaller than a grain. Only the job's last ranks may use a remainder.
    odd: u32,
    /// The mean harm to later jobs for each of the `whole` nodes, if they were taken.
    harm: f64,
    /// The mean contention of those nodes' leaves, if they were taken.
    contention: f64,
}

/// A switch with free nodes beneath it. A switch with several parents appears under the first only.
pub(super) struct Branch {
    switch: SwitchId,
    children: Vec<Branch>,
    offer: Offer,
}

impl Branch {
    pub fn under(cluster: LeafCounts, switch: SwitchId) -> Self {
        Self::claim(cluster, switch, &mut vec![false; cluster.loads.len()])
    }

    fn claim(cluster: LeafCounts, switch: SwitchId, claimed: &mut [bool]) -> Self {
        let mut children = Vec::new();
        for &child in &cluster.topology.switch(switch).children {
            if !std::mem::replace(&mut claimed[child.index()], true) {
                let branch = Self::claim(cluster, child, claimed);
                if !branch.children.is_empty() || cluster.load(child).free > 0 {
                    children.push(branch);
                }
            }
        }
        Self { switch, children, offer: Offer::default() }
    }

    fn room(&self) -> u32 {
        self.offer.whole + self.offer.odd
    }

    /// Computes the offer of this branch and all beneath it, with at most the share `ceiling` of
    /// each leaf communicating. Returns the size of the largest job that fits.
    pub fn offer(&mut self, scorer: &Scorer, grain: u32, ceiling: f64) -> u32 {
        if self.children.is_empty() {
            let load = scorer.cluster.load(self.switch);
            let allowed = ((ceiling * f64::from(load.size)) as u32).saturating_sub(load.comm);
            let room = allowed.min(load.free);
            let (whole, odd) = (room - room % grain, room % grain);
            let run = scorer.run(self.switch, if whole > 0 { whole } else { odd });
            let harm = scorer.harm(&run) / f64::from(run.nodes.max(1));
            self.offer = Offer { whole, odd, harm, contention: run.contention() };
            return room;
        }
        let mut sum = Offer::default();
        for child in &mut self.children {
            child.offer(scorer, grain, ceiling);
            sum.whole += child.offer.whole;
            sum.odd = sum.odd.max(child.offer.odd);
            sum.harm += child.offer.harm * f64::from(child.offer.whole);
            sum.contention += child.offer.contention * f64::from(child.offer.whole);
        }
        let nodes = f64::from(sum.whole.max(1));
        self.offer = Offer { harm: sum.harm / nodes, contention: sum.contention / nodes, ..sum };
        self.room()
    }

    /// Divides `nodes` among this branch's leaves and appends the shares to `takes`. `nodes` must
    /// not exceed the result of the last [`offer`](Self::offer).
    pub fn divide(&self, nodes: u32, grain: u32, preference: Preference, takes: &mut Vec<Take>) {
        if self.children.is_empty() {
            return takes.push((self.switch, nodes));
        }
        let mut asked: Vec<&Self> = self.children.iter().filter(|child| child.room() > 0).collect();
        asked.sort_by(|a, b| preference.compare(&a.offer, &b.offer));

        // Each child gives a multiple of `unit`, except the one that takes the job's remainder.
        let in_units = |unit| asked.iter().map(|child| child.room() / unit * unit).sum::<u32>();
        let tail = |unit| asked.iter().rposition(|child| child.room() % unit >= nodes % unit);
        let fits = |unit| match in_units(unit) {
            enough if enough >= nodes => true,
            short => short == nodes - nodes % unit && tail(unit).is_some(),
        };
        let mut unit = grain;
        while unit < nodes && fits(2 * unit) {
            unit *= 2;
        }
        if let Some(tail) = tail(unit).filter(|_| in_units(unit) < nodes) {
            asked[tail..].rotate_left(1);
        }

        let (mut shares, mut needed) = (Vec::new(), nodes);
        for child in asked {
            let share = if child.room() >= needed { needed } else { child.room() / unit * unit };
            shares.extend((share > 0).then_some((child, share)));
            needed -= share;
        }
        debug_assert_eq!(needed, 0);
        // The largest share goes first, since the early steps of a binomial tree use only the first
        // ranks.
        shares.sort_by_key(|&(_, share)| (share % unit != 0, Reverse(share)));
        for (child, share) in shares {
            child.divide(share, grain, preference, takes);
        }
    }
}

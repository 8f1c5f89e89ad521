//! Assigns cores to each rank on its host, and binds the rank to the domain around those cores.

use std::ops::Range;

use super::error::MapError;
use super::hosts::{Host, Hosts};
use super::rank::MappedRank;
use super::{Level, MapPolicy, MapRules};

pub(super) fn bind(
    hosts: &Hosts,
    rules: MapRules,
    ranks: &mut [MappedRank],
) -> Result<(), MapError> {
    let Some(level) = rules.binding() else { return Ok(()) };
    let may_share = level != Level::Core || rules.map_by.oversubscribe;
    let mut binders: Vec<Option<CoreBinder>> = hosts.iter().map(|_| None).collect();
    for (number, rank) in ranks.iter_mut().enumerate() {
        let host = &hosts[rank.host];
        let binder = match &mut binders[rank.host] {
            Some(binder) => binder,
            vacant => vacant.insert(CoreBinder::new(host, rules)?),
        };
        let (indices, is_shared) = binder.next_slot();
        if is_shared && !may_share {
            let (cores, sockets) = (host.layout.cores().len(), host.layout.domains(Level::Socket));
            let host = host.name.clone();
            return Err(MapError::NoCore { rank: number, host, cores, sockets: sockets.len() });
        }
        rank.cores = Some(host.layout.widen(indices, level));
    }
    Ok(())
}

/// Hands out the slots of one host to its ranks. Here a slot is as many consecutive cores as one
/// rank needs.
struct CoreBinder {
    domains: Vec<Domain>,
    width: usize,
    /// How many consecutive ranks each domain gets in turn. With `None`, each domain that has room
    /// gets one.
    block: Option<usize>,
    slots: usize,
    bound: usize,
    next: usize,
}

struct Domain {
    first_core: usize,
    slots: usize,
    taken: usize,
}

impl CoreBinder {
    fn new(host: &Host, rules: MapRules) -> Result<Self, MapError> {
        let (level, block) = match rules.map_by.policy {
            MapPolicy::Across(level) => (level, None),
            MapPolicy::Per(ranks, level) => (level, Some(ranks.get() as usize)),
            MapPolicy::Slot | MapPolicy::Node { .. } | MapPolicy::Balance => (Level::Node, None),
        };
        let wanted = rules.map_by.cores_per_rank.map_or(1, u32::from);
        let width = wanted as usize;
        let spans = host.layout.domains(level);
        let sizes = spans.iter().map(Range::len);
        // `ppr` puts ranks in every domain, so the smallest must fit a rank. Otherwise the largest
        // must.
        let cores = if block.is_some() { sizes.min() } else { sizes.max() }.unwrap_or(0);
        if cores < width {
            return Err(MapError::NarrowDomain { wanted, level, host: host.name.clone(), cores });
        }
        let domain = |span: Range<usize>| Domain {
            first_core: span.start,
            slots: span.len() / width,
            taken: 0,
        };
        let domains: Vec<_> = spans.into_iter().map(domain).collect();
        let slots = domains.iter().map(|domain| domain.slots).sum();
        Ok(Self { domains, width, block, slots, bound: 0, next: 0 })
    }

    /// The indices of the next rank's cores, and whether another rank already has them.
    fn next_slot(&mut self) -> (Range<usize>, bool) {
        let chosen = match self.block {
            Some(block) => self.bound / block % self.domains.len(),
            None => self.next_with_room(),
        };
        let domain = &mut self.domains[chosen];
        let start = domain.first_core + domain.taken % domain.slots * self.width;
        domain.taken += 1;
        self.bound += 1;
        (start..start + self.width, domain.taken > domain.slots)
    }

    /// The next domain with a free slot. No slot gets a second rank until every slot has one, and
    /// so on.
    fn next_with_room(&mut self) -> usize {
        let filling = self.bound / self.slots + 1;
        if self.bound.is_multiple_of(self.slots) {
            self.next = 0;
        }
        loop {
            let chosen = self.next;
            self.next = (chosen + 1) % self.domains.len();
            if self.domains[chosen].taken < self.domains[chosen].slots * filling {
                return chosen;
            }
        }
    }
}

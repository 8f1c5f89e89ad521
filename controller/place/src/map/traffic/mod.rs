//! Mapping by traffic: puts ranks that exchange much data close together.
//!
//! The mapping rules have already chosen the slots (a host, and cores if bound). Ranks only swap
//! slots, so every limit still holds.

mod bisect;
mod cut;
mod graph;
mod matrix;
mod partition;

pub use matrix::TrafficMatrix;
use serde::Serialize;

use super::error::MapError;
use super::hosts::Hosts;
use super::network::HostDistances;
use super::rank::MappedRank;
use super::{Level, MapRequest};

/// The boundaries inside a host, from the cheapest to cross to the most expensive.
const BORDERS: [Level; 3] = [Level::Numa, Level::Socket, Level::Board];

/// What the measured traffic would cost under a mapping. Earlier fields matter more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TrafficCost {
    /// Bytes times the network links that they cross.
    pub byte_hops: u128,
    /// Bytes that leave their host.
    pub between_hosts: u128,
    /// Bytes between bound ranks on different sockets of one host.
    pub between_sockets: u128,
    /// Bytes between bound ranks on different NUMA nodes of one socket.
    pub between_numa_nodes: u128,
}

/// The cost without and with mapping by traffic. `after` is never higher than `before`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct TrafficSaving {
    /// The cost under the mapping rules alone.
    pub before: TrafficCost,
    /// The cost after ranks have swapped slots.
    pub after: TrafficCost,
}

pub(super) fn rearrange(
    request: &MapRequest,
    traffic: &TrafficMatrix,
    network: &HostDistances,
    ranks: &mut Vec<MappedRank>,
) -> Result<TrafficSaving, MapError> {
    if traffic.ranks() as usize != ranks.len() {
        return Err(MapError::OtherSize { measured: traffic.ranks(), mapped: ranks.len() });
    }
    if request.programs.len() > 1 && request.programs.iter().any(|it| it.hosts.is_some()) {
        return Err(MapError::TrafficWithOwnHosts);
    }
    let machine = Machine { hosts: request.hosts, network };
    let slots = machine.ordered_slots(ranks);
    let gaps: Vec<u32> = slots.windows(2).map(|pair| machine.gap(pair[0], pair[1])).collect();
    let mut order = partition::assign(&traffic.graph(), &gaps);

    // Among slots that are equally close, keep the ranks in ascending order.
    let mut rest = order.as_mut_slice();
    for alike in gaps.split(|&gap| gap > 0) {
        rest.split_off_mut(..=alike.len()).unwrap_or_default().sort_unstable();
    }
    let mut moved = ranks.clone();
    for (slot, number) in slots.into_iter().zip(order) {
        let rank = &mut moved[number as usize];
        (rank.host, rank.cores) = (slot.host, slot.cores.clone());
    }

    let [before, after] = [&*ranks, &moved].map(|ranks| machine.cost(traffic, ranks));
    if after < before {
        *ranks = moved;
    }
    Ok(TrafficSaving { before, after: after.min(before) })
}

struct Machine<'a> {
    hosts: &'a Hosts,
    network: &'a HostDistances<'a>,
}

impl Machine<'_> {
    /// The slots of `ranks`, ordered so that close slots are adjacent.
    fn ordered_slots<'r>(&self, ranks: &'r [MappedRank]) -> Vec<&'r MappedRank> {
        let mut by_host = vec![Vec::new(); self.hosts.len()];
        for rank in ranks {
            by_host[rank.host].push(rank);
        }
        for slots in &mut by_host {
            slots.sort_by_key(|slot| slot.cores.as_ref().map(|cores| cores.start));
        }
        let used = (0..by_host.len()).filter(|&host| !by_host[host].is_empty()).collect();
        self.network.chain(used).into_iter().flat_map(|host| &by_host[host]).copied().collect()
    }

    /// The most expensive boundary between two slots of one host, as an index into [`BORDERS`].
    fn border(&self, a: &MappedRank, b: &MappedRank) -> Option<usize> {
        let cores = self.hosts[a.host].layout.cores();
        let (a, b) = (&cores[a.cores.as_ref()?.start], &cores[b.cores.as_ref()?.start]);
        BORDERS.iter().rposition(|level| a.domain(*level) != b.domain(*level))
    }

    /// An ordinal distance between two slots; 0 is the closest.
    fn gap(&self, a: &MappedRank, b: &MappedRank) -> u32 {
        match self.network.distance(a.host, b.host) {
            0 => self.border(a, b).map_or(0, |border| border as u32 + 1),
            links => BORDERS.len() as u32 + links,
        }
    }

    fn cost(&self, traffic: &TrafficMatrix, ranks: &[MappedRank]) -> TrafficCost {
        let mut cost = TrafficCost::default();
        for &(from, to, bytes) in traffic.flows() {
            let (from, to, bytes) = (&ranks[from as usize], &ranks[to as usize], u128::from(bytes));
            let links = self.network.distance(from.host, to.host);
            cost.byte_hops += bytes * u128::from(links);
            if links > 0 {
                cost.between_hosts += bytes;
            } else if let Some(border) = self.border(from, to) {
                match BORDERS[border] {
                    Level::Numa => cost.between_numa_nodes += bytes,
                    _ => cost.between_sockets += bytes,
                }
            }
        }
        cost
    }
}

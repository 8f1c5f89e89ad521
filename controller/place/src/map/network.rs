//! Distances between a job's hosts.

use std::collections::{HashMap, VecDeque};

use super::hosts::{Hosts, without_domain};
use crate::topology::{SwitchId, Topology};

/// The number of links between two hosts on one leaf switch.
const SAME_LEAF: u32 = 2;
/// The fewest links between hosts of different switches.
const NEXT_LEAF: u32 = 4;

/// The leaf switch of each host, by the host's index in the job's list. Without a topology, all
/// hosts share one switch.
pub(super) struct HostDistances<'a> {
    topology: Option<&'a Topology>,
    leaves: Vec<Option<SwitchId>>,
    /// The distance between hosts with no known path: that of one level above the highest switch.
    far: u32,
}

impl<'a> HostDistances<'a> {
    pub fn new(hosts: &Hosts, topology: Option<&'a Topology>) -> Self {
        let leaf = |name: &str| {
            let topology = topology?;
            let node = (topology.node(name))
                .or_else(|| topology.node(without_domain(name)))
                .or_else(|| topology.node(&without_domain(name).to_ascii_lowercase()))?;
            Some(topology.leaf_of(node))
        };
        let top = topology.and_then(|it| it.switches().map(|(_, switch)| switch.level).max());
        let far = top.map_or(SAME_LEAF, |level| 2 * (level + 2));
        Self { topology, leaves: hosts.iter().map(|host| leaf(&host.name)).collect(), far }
    }

    pub fn has(&self, host: usize) -> bool {
        self.topology.is_none() || self.leaves[host].is_some()
    }

    /// The number of links between two hosts.
    pub fn distance(&self, a: usize, b: usize) -> u32 {
        let known = || self.topology?.leaf_distance(self.leaves[a]?, self.leaves[b]?);
        if a == b { 0 } else { known().unwrap_or(self.far) }
    }

    /// Orders `hosts` as a nearest-neighbour chain: each host is followed by the nearest remaining
    /// one.
    ///
    /// The first stays first, ties go to the earlier host, and unknown hosts come last.
    pub fn chain(&self, hosts: Vec<usize>) -> Vec<usize> {
        // A leaf's hosts are nearer to each other than to any other, so only leaves need comparing.
        let mut places = HashMap::new();
        let mut leaves: VecDeque<Vec<usize>> = VecDeque::new();
        let (known, unknown): (Vec<_>, Vec<_>) =
            hosts.into_iter().partition(|&host| self.leaves[host].is_some());
        for host in known {
            let place = *places.entry(self.leaves[host]).or_insert(leaves.len());
            leaves.resize(places.len(), Vec::new());
            leaves[place].push(host);
        }
        let mut chain = Vec::new();
        let mut next = 0;
        while let Some(leaf) = leaves.remove(next) {
            next = self.nearest(leaf[0], leaves.iter().map(|other| other[0]));
            chain.extend(leaf);
        }
        chain.extend(unknown);
        chain
    }

    /// The index of the first of `others` that is nearest to `host`. All of `others` are on other
    /// leaves.
    fn nearest(&self, host: usize, others: impl Iterator<Item = usize>) -> usize {
        let mut best = (u32::MAX, 0);
        for (place, other) in others.enumerate() {
            best = best.min((self.distance(host, other), place));
            if best.0 == NEXT_LEAF {
                break;
            }
        }
        best.1
    }
}

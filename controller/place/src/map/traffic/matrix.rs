//! The measured traffic of a job.

use super::graph::TrafficGraph;
use crate::map::limits::MAX_MAPPED_RANKS;

/// The bytes sent between each pair of ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrafficMatrix {
    ranks: u32,
    flows: Vec<(u32, u32, u64)>,
}

impl TrafficMatrix {
    /// The traffic of a job with `ranks` ranks. Each flow is a sender, a receiver and a byte count.
    pub fn new(
        ranks: u32,
        flows: impl IntoIterator<Item = (u32, u32, u64)>,
    ) -> Result<Self, String> {
        if !(1..=MAX_MAPPED_RANKS).contains(&ranks) {
            return Err(format!("a job has from 1 to {MAX_MAPPED_RANKS} ranks, not {ranks}"));
        }
        let mut flows: Vec<_> = flows.into_iter().collect();
        if let Some((from, to, _)) = flows.iter().find(|&&(from, to, _)| from.max(to) >= ranks) {
            return Err(format!("rank {from} sends to rank {to}, but there are {ranks} ranks"));
        }
        flows.retain(|&(from, to, bytes)| from != to && bytes > 0);
        Ok(Self { ranks, flows })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// The flows as sender, receiver and bytes, without what ranks sent to themselves.
    pub fn flows(&self) -> &[(u32, u32, u64)] {
        &self.flows
    }

    /// All bytes between different ranks.
    pub fn bytes(&self) -> u128 {
        self.flows.iter().map(|flow| u128::from(flow.2)).sum()
    }

    pub(super) fn graph(&self) -> TrafficGraph {
        // Scale the weights down so that their sum, doubled, fits in an `i64`.
        let shift = (self.bytes() >> 60).checked_ilog2().map_or(0, |bits| bits + 1);
        let edges = self.flows.iter().map(|&(from, to, bytes)| (from, to, (bytes >> shift) as i64));
        TrafficGraph::new(self.ranks, edges)
    }
}

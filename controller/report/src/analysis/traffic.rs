//! The point-to-point traffic between a job's ranks.

use std::collections::BTreeMap;

use lockstep_model::{Accuracy, Flow, RankTotals};

use crate::figures::ratio;
use crate::report::JobReport;

/// The point-to-point messages of one MPI world.
pub struct WorldTraffic<'a> {
    pub world: &'a [RankTotals],
    /// One more than the highest rank that sent or received.
    pub size: u64,
    /// The traffic of each `[sender, receiver]` pair.
    pub flows: Vec<([u32; 2], Flow)>,
    pub accuracy: Accuracy,
    /// The number of messages whose receivers are unknown.
    pub missing: u64,
    /// Whether flows are weighed by bytes. If most sizes are unknown, they are weighed by messages.
    pub by_bytes: bool,
}

impl<'a> WorldTraffic<'a> {
    /// The traffic of the job's world that sent the most messages, if any sent one.
    pub fn of(job: &'a JobReport) -> Option<Self> {
        let matrices = job.worlds().map(Self::of_world).filter(|it| !it.flows.is_empty());
        matrices.max_by_key(|matrix| matrix.total().messages)
    }

    fn of_world(world: &'a [RankTotals]) -> Self {
        let (flows, accuracy) = (Vec::new(), Accuracy::Exact);
        let mut matrix = Self { world, size: 0, flows, accuracy, missing: 0, by_bytes: true };
        let mut without_size = 0u64;
        for rank in world {
            matrix.size = matrix.size.max(u64::from(rank.rank) + 1);
            let Some(traffic) = &rank.traffic else {
                matrix.accuracy = Accuracy::Incomplete;
                continue;
            };
            matrix.accuracy = matrix.accuracy.max(traffic.accuracy);
            let missing = plus(traffic.untranslated, traffic.overflow).messages;
            matrix.missing = matrix.missing.saturating_add(missing);
            without_size = without_size.saturating_add(traffic.unsized_messages);
            for peer in traffic.peers.iter().filter(|peer| peer.messages > 0) {
                matrix.size = matrix.size.max(u64::from(peer.rank) + 1);
                let flow = Flow { messages: peer.messages, bytes: peer.bytes };
                matrix.flows.push(([rank.rank, peer.rank], flow));
            }
        }
        let total = matrix.total();
        matrix.by_bytes = total.bytes > 0 && without_size <= total.messages / 2;
        matrix
    }

    pub fn total(&self) -> Flow {
        self.flows.iter().map(|(_, flow)| *flow).fold(Flow::default(), plus)
    }

    pub fn weight(&self, flow: Flow) -> u64 {
        if self.by_bytes { flow.bytes } else { flow.messages }
    }

    /// The flows between blocks of `width` consecutive ranks.
    pub fn blocks(&self, width: u64) -> BTreeMap<[u64; 2], Flow> {
        let mut blocks = BTreeMap::<_, Flow>::new();
        for (pair, flow) in &self.flows {
            let block = blocks.entry(pair.map(|rank| u64::from(rank) / width)).or_default();
            *block = plus(*block, *flow);
        }
        blocks
    }

    /// The share of the traffic that went between hosts, if every receiver's host is known.
    pub fn between_hosts(&self) -> Option<f64> {
        let hosts: BTreeMap<_, _> = self.world.iter().map(|rank| (rank.rank, &rank.host)).collect();
        let mut left = 0.0;
        for ([from, to], flow) in &self.flows {
            if hosts.get(from)? != hosts.get(to)? {
                left += self.weight(*flow) as f64;
            }
        }
        Some(ratio(left, self.weight(self.total()) as f64).min(1.0))
    }
}

fn plus(a: Flow, b: Flow) -> Flow {
    Flow { messages: a.messages.saturating_add(b.messages), bytes: a.bytes.saturating_add(b.bytes) }
}

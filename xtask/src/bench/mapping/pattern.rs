//! Traffic between ranks, written in the formats of Lockstep and of Scotch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Scotch adds weights in 32 bits, so they are scaled to this total.
const SCOTCH_TOTAL: u64 = 1 << 24;
/// The fields that every rank of a report must have.
const REQUIRED: &str = r#""host":"n","wall_s":1,"mpi_s":0,"frozen_s":0,"parked_s":0,"calls":{}"#;

#[derive(Clone)]
pub struct TrafficPattern {
    pub ranks: usize,
    /// Sender, receiver and bytes.
    pub flows: Vec<(usize, usize, u64)>,
}

impl TrafficPattern {
    /// Each cell exchanges the same amount with its neighbour along each axis.
    pub fn stencil(sides: [usize; 3], is_periodic: bool) -> Self {
        let ranks = sides.iter().product();
        let (mut flows, mut stride) = (Vec::new(), 1);
        for side in sides.into_iter().filter(|&side| side > 1) {
            for cell in 0..ranks {
                let at = cell / stride % side;
                let next = cell - at * stride + (at + 1) % side * stride;
                if is_periodic || next > cell {
                    flows.extend([(cell, next, 1), (next, cell, 1)]);
                }
            }
            stride *= side;
        }
        Self { ranks, flows }
    }

    /// The traffic of a report's first job.
    pub fn from_report(json: &[u8]) -> Result<Self> {
        let report: Value = serde_json::from_slice(json)?;
        let ranks = report["jobs"][0]["ranks"].as_array().context("the report has no ranks")?;
        let mut flows = Vec::new();
        for (from, rank) in ranks.iter().enumerate() {
            for peer in rank["traffic"]["peers"].as_array().into_iter().flatten() {
                let flow = peer["rank"].as_u64().zip(peer["bytes"].as_u64());
                flows.extend(flow.map(|(to, bytes)| (from, to as usize, bytes)));
            }
        }
        ensure!(flows.iter().any(|flow| flow.2 > 0), "the report has no traffic");
        Ok(Self { ranks: ranks.len(), flows })
    }

    /// The same traffic with the ranks renumbered at random.
    pub fn shuffled(mut self) -> Self {
        let mut numbers: Vec<usize> = (0..self.ranks).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        for (from, to, _) in &mut self.flows {
            (*from, *to) = (numbers[*from], numbers[*to]);
        }
        self
    }

    /// A minimal Lockstep report that holds this traffic.
    pub fn report(&self) -> String {
        let mut peers = vec![Vec::new(); self.ranks];
        for &(from, to, bytes) in &self.flows {
            peers[from].push(format!(r#"{{"rank":{to},"messages":1,"bytes":{bytes}}}"#));
        }
        let rank = |(rank, peers): (usize, &Vec<String>)| {
            let traffic = format!(r#"{{"accuracy":"exact","peers":[{}]}}"#, peers.join(","));
            format!(r#"{{"rank":{rank},{REQUIRED},"traffic":{traffic}}}"#)
        };
        let ranks = peers.iter().enumerate().map(rank).collect::<Vec<_>>().join(",");
        let job = format!(r#"{{"name":"x","exit_code":0,"wall_s":1,"ranks":[{ranks}]}}"#);
        format!(r#"{{"schema":1,"jobs":[{job}]}}"#)
    }

    /// An undirected graph with edge weights, in Scotch's source format.
    pub fn scotch_graph(&self) -> String {
        let unit = self.flows.iter().map(|flow| flow.2).sum::<u64>().div_ceil(SCOTCH_TOTAL);
        let mut edges = vec![BTreeMap::<usize, u64>::new(); self.ranks];
        for &(a, b, bytes) in self.flows.iter().filter(|&&(a, b, bytes)| a != b && bytes > 0) {
            *edges[a].entry(b).or_default() += bytes;
            *edges[b].entry(a).or_default() += bytes;
        }
        let arcs: usize = edges.iter().map(BTreeMap::len).sum();
        let mut text = format!("0\n{} {arcs}\n0 010\n", self.ranks);
        for links in edges {
            text += &links.len().to_string();
            text.extend(links.iter().map(|(to, bytes)| format!(" {} {to}", bytes.div_ceil(unit))));
            text.push('\n');
        }
        text
    }
}

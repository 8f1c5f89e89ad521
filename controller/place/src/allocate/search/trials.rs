//! Simulates each strategy on its own copy of the cluster, with the real jobs' starts and ends.

use std::collections::BTreeMap;

use super::evidence::StrategyEvidence;
use super::strategy::Strategy;
use crate::allocate::reference::SwitchScope;
use crate::allocate::request::{LeafChoice, NodeRequest, Take};
use crate::occupancy::{LeafCounts, Load};
use crate::profile::CommClass;
use crate::topology::Topology;

/// Hysteresis: another strategy's lead must be this many times the current one's to replace it.
const HYSTERESIS: f64 = 1.1;

/// Decides which strategy the real cluster follows: the cautious one, until another has proved
/// cheaper even with its effect on later jobs counted.
#[derive(Clone, Debug)]
pub(in crate::allocate) struct Trials {
    cautious: ShadowCluster,
    rivals: [(ShadowCluster, StrategyEvidence); 2],
    leader: Strategy,
}

impl Trials {
    pub fn new(idle: LeafCounts) -> Self {
        let shadow = |strategy| ShadowCluster {
            strategy,
            loads: idle.loads.to_vec(),
            jobs: BTreeMap::new(),
        };
        let rivals = [Strategy::Packed, Strategy::Spread]
            .map(|it| (shadow(it), StrategyEvidence::default()));
        Self { cautious: shadow(Strategy::Cautious), rivals, leader: Strategy::Cautious }
    }

    pub fn start(&mut self, id: u64, job: &SwitchScope) -> LeafChoice {
        let (topology, request) = (job.cluster.topology, job.request);
        let baseline = self.cautious.start(id, topology, request);
        for (shadow, evidence) in &mut self.rivals {
            if let Some((baseline, cost)) = baseline.zip(shadow.start(id, topology, request))
                && request.profile.class == CommClass::Comm
            {
                evidence.add(baseline, cost);
            }
        }
        self.leader = self.elect();
        self.leader.choose(job)
    }

    pub fn end(&mut self, id: u64) {
        self.cautious.end(id);
        for (shadow, _) in &mut self.rivals {
            shadow.end(id);
        }
    }

    fn elect(&self) -> Strategy {
        let running = self.cautious.jobs.values().filter(|job| job.class == CommClass::Comm);
        let at_stake = running.map(|job| job.cost).sum();
        let proven = self.rivals.iter().filter_map(|(shadow, evidence)| {
            let leads = shadow.strategy == self.leader;
            let lead = evidence.proven_lead(at_stake, leads)?;
            Some((if leads { lead * HYSTERESIS } else { lead }, shadow.strategy))
        });
        proven.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(Strategy::Cautious, |(_, best)| best)
    }
}

/// The cluster as it would be if one strategy had placed every job.
#[derive(Clone, Debug)]
struct ShadowCluster {
    strategy: Strategy,
    loads: Vec<Load>,
    jobs: BTreeMap<u64, ShadowJob>,
}

#[derive(Clone, Debug)]
struct ShadowJob {
    class: CommClass,
    takes: Vec<Take>,
    cost: f64,
}

impl ShadowCluster {
    /// Places the job in this simulation. Returns its cost, or `None` if there is no room.
    fn start(&mut self, id: u64, topology: &Topology, request: NodeRequest) -> Option<f64> {
        self.end(id);
        let job = SwitchScope::find(LeafCounts { topology, loads: &self.loads }, request)?;
        let best = self.strategy.select(&job);
        let (cost, runs) = (best.cost(), best.runs);
        for run in &runs {
            let load = &mut self.loads[run.leaf.index()];
            (load.free, load.comm) = (load.free - run.nodes, run.comm);
        }
        let takes = runs.iter().map(|run| (run.leaf, run.nodes)).collect();
        self.jobs.insert(id, ShadowJob { class: request.profile.class, takes, cost });
        Some(cost)
    }

    fn end(&mut self, id: u64) {
        let Some(ShadowJob { class, takes, .. }) = self.jobs.remove(&id) else { return };
        for (leaf, nodes) in takes {
            let load = &mut self.loads[leaf.index()];
            load.free += nodes;
            load.comm -= if class == CommClass::Comm { nodes } else { 0 };
        }
    }
}

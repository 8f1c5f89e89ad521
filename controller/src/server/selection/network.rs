//! The site's topology, limited to the nodes that have joined, and the allocator that works on it.

use std::collections::HashMap;

use lockstep_model::JobId;
use lockstep_place::{
    Algorithm, Allocator, NodeAllocation, NodeId, NodeRequest, NodeUse, Occupancy, SwitchId,
    Topology,
};
use lockstep_sched::cluster::NodeIndex;
use lockstep_text::terminal::fit;
use tracing::warn;

pub struct Network {
    listed: Topology,
    algorithm: Algorithm,
    fitted: Topology,
    /// For each node index of the cluster, that node's id in `fitted`.
    ids: Vec<NodeId>,
    allocator: Allocator,
}

impl Network {
    pub fn new(listed: Topology, algorithm: Algorithm) -> Self {
        let (fitted, allocator) = (listed.clone(), Allocator::new(&listed, algorithm));
        Self { listed, algorithm, fitted, ids: Vec::new(), allocator }
    }

    pub fn knows(&self, node: NodeIndex) -> bool {
        node < self.ids.len()
    }

    /// Fits the topology to the cluster's nodes, given in index order. Nodes are only ever appended.
    pub fn fit(&mut self, names: &[&str]) {
        self.fitted = self.listed.fitted_to(names);
        for warning in self.fitted.warnings() {
            warn!("topology: {}", fit(warning, 400));
        }
        self.ids = names.iter().filter_map(|name| self.fitted.node(name)).collect();
        self.allocator = Allocator::new(&self.fitted, self.algorithm);
    }

    /// Picks a job's nodes from `candidates`, which the scheduler has sorted best first.
    pub fn start(
        &mut self,
        job: JobId,
        request: NodeRequest,
        candidates: &[NodeIndex],
        communicating: &[NodeIndex],
    ) -> Option<(Vec<NodeIndex>, NodeAllocation<'_>)> {
        let (topology, ids) = (&self.fitted, &self.ids);
        let mut cluster = Occupancy::idle(topology);
        cluster.set(topology.nodes(), NodeUse::Busy);
        cluster.set(communicating.iter().map(|&node| ids[node]), NodeUse::Communicating);
        cluster.set(candidates.iter().map(|&node| ids[node]), NodeUse::Free);
        let given = self.allocator.start(job.0, request, &cluster)?;

        // Nodes on one leaf switch cost the same, so the scheduler's order decides among them.
        let mut by_leaf: HashMap<SwitchId, Vec<NodeIndex>> = HashMap::new();
        for &node in candidates {
            by_leaf.entry(topology.leaf_of(ids[node])).or_default().push(node);
        }
        for run in given.layout.leaves() {
            let best = by_leaf.get_mut(&run.leaf)?;
            best.truncate(run.nodes as usize);
            best.sort_by_key(|&node| std::cmp::Reverse(ids[node]));
        }
        let nodes = given.nodes.iter().map(|&node| by_leaf.get_mut(&topology.leaf_of(node))?.pop());
        Some((nodes.collect::<Option<_>>()?, given))
    }

    pub fn end(&mut self, job: JobId) {
        self.allocator.end(job.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nodes join in the order of `NAMES`, and `x` is on no leaf.
    const NAMES: [&str; 7] = ["b3", "a1", "x", "b1", "a2", "b2", "a3"];

    fn chosen(nodes: u32, candidates: &[NodeIndex], communicating: &[NodeIndex]) -> Option<String> {
        let text =
            "SwitchName=a Nodes=a[1-9]\nSwitchName=b Nodes=b[1-3]\nSwitchName=top Switches=a,b";
        let mut network = Network::new(Topology::parse(text).unwrap(), Algorithm::Greedy);
        network.fit(&NAMES);
        let request = NodeRequest { nodes, profile: "1".parse().unwrap() };
        let (nodes, _) = network.start(JobId(1), request, candidates, communicating)?;
        Some(nodes.iter().map(|&node| NAMES[node]).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_leaf_gives_the_schedulers_best_nodes_in_name_order() {
        assert_eq!(chosen(2, &[0, 1, 5, 3], &[]).unwrap(), "b2 b3");
    }

    #[test]
    fn other_jobs_traffic_counts() {
        assert_eq!(chosen(3, &[1, 4, 3, 5], &[0]).unwrap(), "a1 a2 b1");
        assert_eq!(chosen(3, &[1, 4, 3, 5], &[6]).unwrap(), "b1 b2 a1");
    }

    #[test]
    fn an_unlisted_node_runs_jobs_apart() {
        assert_eq!(chosen(1, &[2], &[]).unwrap(), "x");
        assert_eq!(chosen(2, &[2, 1], &[]), None);
    }
}

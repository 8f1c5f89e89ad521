//! A topology in a few numbers.

use serde::Serialize;

use super::graph::{Switch, Topology, TopologyKind};

/// Counts of what a topology file declares. Blocks count as leaves, and groups of blocks do not
/// count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TopologySummary {
    /// The kind of network.
    pub kind: TopologyKind,
    /// Distinct nodes.
    pub nodes: usize,
    /// Switches that have nodes directly beneath them.
    pub leaf_switches: usize,
    /// Levels of switches; 1 if there are only leaves.
    pub levels: u32,
    /// All switches.
    pub switches: usize,
    /// Switches with none above them.
    pub roots: usize,
    /// Nodes that are listed on more than one leaf.
    pub multi_leaf_nodes: usize,
    /// The number of nodes on the smallest leaf.
    pub min_leaf: usize,
    /// The number of nodes on the largest leaf.
    pub max_leaf: usize,
}

impl Topology {
    /// Counts what the file declares.
    pub fn summary(&self) -> TopologySummary {
        let declared = || self.switches.iter().filter(|switch| !switch.implied);
        let leaf_sizes = || declared().filter(|it| it.level == 0).map(|leaf| leaf.nodes.len());
        let is_root = |it: &&Switch| it.parents.iter().all(|&parent| self.switch(parent).implied);
        TopologySummary {
            kind: self.kind,
            nodes: self.names.len(),
            leaf_switches: leaf_sizes().count(),
            levels: declared().map(|switch| switch.level + 1).max().unwrap_or(0),
            switches: declared().count(),
            roots: declared().filter(is_root).count(),
            multi_leaf_nodes: self.multi_leaf_nodes,
            min_leaf: leaf_sizes().min().unwrap_or(0),
            max_leaf: leaf_sizes().max().unwrap_or(0),
        }
    }
}

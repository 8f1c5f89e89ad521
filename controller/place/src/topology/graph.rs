//! The switches and nodes of a topology, and the distances between them.

use serde::Serialize;

use crate::hostlist::natural_order;

/// A node's index among the topology's node names, in natural order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(super) u32);

/// A switch's index in the topology file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SwitchId(pub(super) u32);

impl NodeId {
    /// The index, from 0 to below the number of nodes.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl SwitchId {
    /// The index, from 0 to below the number of switches.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Which of Slurm's topology plugins a file is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TopologyKind {
    /// A hierarchy of switches.
    Tree,
    /// Blocks, each taken as a leaf, grouped in powers of two.
    Block,
    /// Rings, each taken as a leaf on its own.
    Ring,
    /// Toruses, each taken as a leaf on its own.
    Torus3d,
    /// All nodes are equally far apart.
    Flat,
}

/// A switch, a block or a ring.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Switch {
    /// The switch's name in the file.
    pub name: String,
    /// 0 for a leaf, else one more than its highest child.
    pub level: u32,
    /// The switches directly beneath it.
    pub children: Vec<SwitchId>,
    /// The switches directly above it.
    pub parents: Vec<SwitchId>,
    /// A leaf's nodes, in natural order. Other switches have none.
    pub nodes: Vec<NodeId>,
    /// The leaves at or beneath it, in file order.
    pub leaves: Vec<SwitchId>,
    /// Whether the switch was added here and is not in the file: a group of blocks, or the leaf for
    /// unlisted nodes.
    pub implied: bool,
    /// For a leaf, itself and every switch above it, by rising level.
    pub(super) ancestors: Vec<(u32, SwitchId)>,
}

impl Switch {
    pub(super) fn unlinked(name: String, children: Vec<SwitchId>) -> Self {
        Self {
            name,
            level: 0,
            children,
            parents: Vec::new(),
            nodes: Vec::new(),
            leaves: Vec::new(),
            implied: false,
            ancestors: Vec::new(),
        }
    }
}

/// A validated network topology.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub(super) kind: TopologyKind,
    pub(super) names: Vec<String>,
    leaf_of: Vec<SwitchId>,
    pub(super) switches: Vec<Switch>,
    pub(super) multi_leaf_nodes: usize,
    pub(super) warnings: Vec<String>,
}

impl Topology {
    /// A topology with these switches and no nodes yet.
    pub(super) fn empty(kind: TopologyKind, switches: Vec<Switch>, warnings: Vec<String>) -> Self {
        Self {
            kind,
            names: Vec::new(),
            leaf_of: Vec::new(),
            switches,
            multi_leaf_nodes: 0,
            warnings,
        }
    }

    /// Nodes must be added in natural order.
    pub(super) fn add_node(&mut self, name: String, leaf: SwitchId) {
        self.switches[leaf.index()].nodes.push(NodeId(self.names.len() as u32));
        self.names.push(name);
        self.leaf_of.push(leaf);
    }

    /// The kind of network that the file describes.
    pub fn kind(&self) -> TopologyKind {
        self.kind
    }

    /// Warnings about a file that is valid but suspicious.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// All nodes, in natural order.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = NodeId> + use<> {
        (0..self.names.len() as u32).map(NodeId)
    }

    /// Finds a node by its exact name.
    pub fn node(&self, name: &str) -> Option<NodeId> {
        let found = self.names.binary_search_by(|known| natural_order(known, name));
        found.ok().map(|index| NodeId(index as u32))
    }

    /// A node's name.
    pub fn name(&self, node: NodeId) -> &str {
        &self.names[node.index()]
    }

    /// The leaf that a node is connected to.
    pub fn leaf_of(&self, node: NodeId) -> SwitchId {
        self.leaf_of[node.index()]
    }

    /// All switches, in file order.
    pub fn switches(&self) -> impl ExactSizeIterator<Item = (SwitchId, &Switch)> {
        (0..self.switches.len() as u32).map(SwitchId).zip(&self.switches)
    }

    /// One switch.
    pub fn switch(&self, id: SwitchId) -> &Switch {
        &self.switches[id.index()]
    }

    /// The links between two nodes: 0 to itself, 2 within a leaf, and 2 more for each level up
    /// to their lowest common switch. `None` if no switch is above both.
    pub fn distance(&self, a: NodeId, b: NodeId) -> Option<u32> {
        if a == b { Some(0) } else { self.leaf_distance(self.leaf_of(a), self.leaf_of(b)) }
    }

    /// The [distance](Self::distance) from a node of leaf `a` to another node of leaf `b`.
    pub fn leaf_distance(&self, a: SwitchId, b: SwitchId) -> Option<u32> {
        let (mut a, mut b) = (&self.switch(a).ancestors[..], &self.switch(b).ancestors[..]);
        loop {
            let (above_a, above_b) = (a.first()?, b.first()?);
            match above_a.cmp(above_b) {
                std::cmp::Ordering::Equal => return Some(2 * (1 + above_a.0)),
                std::cmp::Ordering::Less => a = &a[1..],
                std::cmp::Ordering::Greater => b = &b[1..],
            }
        }
    }
}

//! Which nodes are free, and which load the network.

use crate::profile::CommClass;
use crate::topology::{NodeId, SwitchId, Topology};

/// The state of a node, as placement sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeUse {
    /// Available to a job.
    Free,
    /// Running a compute job, or down, drained or otherwise unavailable.
    Busy,
    /// Running a communication-intensive job.
    Communicating,
}

impl From<CommClass> for NodeUse {
    fn from(class: CommClass) -> Self {
        match class {
            CommClass::Compute => Self::Busy,
            CommClass::Comm => Self::Communicating,
        }
    }
}

/// The node counts of one leaf switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// All nodes of the leaf.
    pub size: u32,
    /// The nodes that are [free](NodeUse::Free).
    pub free: u32,
    /// The nodes that are [communicating](NodeUse::Communicating).
    pub comm: u32,
}

/// The topology and its leaves' node counts: all that an allocation algorithm reads.
#[derive(Clone, Copy)]
pub(crate) struct LeafCounts<'a> {
    pub topology: &'a Topology,
    /// Indexed by switch.
    pub loads: &'a [Load],
}

impl LeafCounts<'_> {
    pub fn load(self, leaf: SwitchId) -> Load {
        self.loads[leaf.index()]
    }

    pub fn free_under(self, switch: SwitchId) -> u32 {
        self.topology.switch(switch).leaves.iter().map(|&leaf| self.load(leaf).free).sum()
    }
}

/// The state of every node of a topology.
#[derive(Clone, Debug)]
pub struct Occupancy<'t> {
    topology: &'t Topology,
    states: Vec<NodeUse>,
    loads: Vec<Load>,
}

impl<'t> Occupancy<'t> {
    /// A cluster with every node free.
    pub fn idle(topology: &'t Topology) -> Self {
        let sizes = topology.switches().map(|(_, switch)| switch.nodes.len() as u32);
        let loads = sizes.map(|size| Load { size, free: size, comm: 0 }).collect();
        Self { topology, states: vec![NodeUse::Free; topology.nodes().len()], loads }
    }

    /// The network.
    pub fn topology(&self) -> &'t Topology {
        self.topology
    }

    /// Puts `nodes` in a state.
    pub fn set(&mut self, nodes: impl IntoIterator<Item = NodeId>, state: NodeUse) {
        for node in nodes {
            let old = std::mem::replace(&mut self.states[node.index()], state);
            let load = &mut self.loads[self.topology.leaf_of(node).index()];
            let recount = |count: u32, of| count + u32::from(state == of) - u32::from(old == of);
            load.free = recount(load.free, NodeUse::Free);
            load.comm = recount(load.comm, NodeUse::Communicating);
        }
    }

    /// One node's state.
    pub fn state(&self, node: NodeId) -> NodeUse {
        self.states[node.index()]
    }

    /// One leaf's counts.
    pub fn load(&self, leaf: SwitchId) -> Load {
        self.loads[leaf.index()]
    }

    /// How many nodes are free at or beneath a switch.
    pub fn free_under(&self, switch: SwitchId) -> u32 {
        self.counts().free_under(switch)
    }

    pub(crate) fn counts(&self) -> LeafCounts<'_> {
        LeafCounts { topology: self.topology, loads: &self.loads }
    }

    /// The size of the largest job that could start now. A job cannot span disconnected networks.
    pub fn largest_fit(&self) -> u32 {
        let roots = self.topology.switches().filter(|(_, switch)| switch.parents.is_empty());
        roots.map(|(root, _)| self.free_under(root)).max().unwrap_or(0)
    }

    /// A leaf's free nodes, in natural order.
    pub(crate) fn free_on(&self, leaf: SwitchId) -> impl Iterator<Item = NodeId> {
        let nodes = self.topology.switch(leaf).nodes.iter().copied();
        nodes.filter(|&node| self.state(node) == NodeUse::Free)
    }
}

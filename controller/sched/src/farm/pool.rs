//! The cores of a farm, and which of them are free.
//!
//! Cores are tracked one by one, not in blocks as MPIScheduler does, so the pool never fragments.

use std::collections::BTreeMap;

/// Identifies one core of the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolCore {
    /// The node's position in the pool.
    pub node: usize,
    /// The core's position in the list that its node's worker offered.
    pub index: usize,
}

#[derive(Clone, Debug)]
struct PoolNode {
    socket_of: Vec<u32>,
    /// The free cores of each socket, in descending order.
    free: BTreeMap<u32, Vec<usize>>,
    free_count: u32,
    is_lost: bool,
}

impl PoolNode {
    fn size(&self) -> u32 {
        if self.is_lost { 0 } else { self.socket_of.len() as u32 }
    }

    fn release(&mut self, index: usize) {
        let free = self.free.entry(self.socket_of[index]).or_default();
        free.insert(free.partition_point(|&other| other > index), index);
        self.free_count += 1;
    }

    fn take(&mut self, mut count: usize) -> Vec<usize> {
        let mut taken = Vec::with_capacity(count);
        while count > 0
            && let Some(free) =
                self.free.values_mut().min_by_key(|free| best_fit_key(free.len(), count))
        {
            let part = count.min(free.len());
            taken.extend(free.drain(free.len() - part..));
            count -= part;
        }
        self.free_count -= taken.len() as u32;
        taken
    }
}

/// A sort key for sockets or nodes with `free` cores. The minimum is the smallest that holds all
/// `wanted` cores or, if none does, the largest.
fn best_fit_key(free: usize, wanted: usize) -> (bool, usize) {
    (free < wanted, free.abs_diff(wanted))
}

/// The cores of all nodes.
#[derive(Clone, Debug)]
pub struct CorePool {
    nodes: Vec<PoolNode>,
    may_span: bool,
    size: u32,
    widest_node: u32,
    free: u32,
}

impl CorePool {
    /// `nodes` lists, for each node, the socket of each of its cores. With `may_span`, a task that
    /// is wider than every node gets cores on several.
    pub fn new(nodes: impl IntoIterator<Item = Vec<u32>>, may_span: bool) -> Self {
        let node = |socket_of: Vec<u32>| {
            let mut node =
                PoolNode { socket_of, free: BTreeMap::new(), free_count: 0, is_lost: false };
            for index in (0..node.socket_of.len()).rev() {
                node.release(index);
            }
            node
        };
        let nodes = nodes.into_iter().map(node).collect();
        let mut pool = Self { nodes, may_span, size: 0, widest_node: 0, free: 0 };
        pool.recount();
        pool
    }

    fn recount(&mut self) {
        self.size = self.nodes.iter().map(PoolNode::size).sum();
        self.widest_node = self.nodes.iter().map(PoolNode::size).max().unwrap_or(0);
        self.free = self.free_by_node().sum();
    }

    /// How many cores there are, busy or free.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The most cores that one task can ever get.
    pub fn widest(&self) -> u32 {
        if self.may_span { self.size } else { self.widest_node }
    }

    pub(super) fn free(&self) -> u32 {
        self.free
    }

    pub(super) fn free_by_node(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.free_count)
    }

    pub(super) fn spans(&self, width: u32) -> bool {
        self.may_span && width > self.widest_node
    }

    /// Whether a node has been taken out of use.
    pub fn is_lost(&self, node: usize) -> bool {
        self.nodes[node].is_lost
    }

    /// The most free cores on one node, leaving out `avoid`.
    pub(super) fn room_on_a_node(&self, avoid: Option<usize>) -> u32 {
        let others = self.free_by_node().enumerate().filter(|&(node, _)| Some(node) != avoid);
        others.map(|(_, free)| free).max().unwrap_or(0)
    }

    /// Takes cores from as few nodes and sockets as possible, by best fit, which keeps large gaps
    /// for wide tasks.
    pub(super) fn take(&mut self, count: u32, avoid: Option<usize>) -> Vec<PoolCore> {
        let mut cores = Vec::with_capacity(count as usize);
        while let wanted @ 1.. = count as usize - cores.len() {
            let usable = (self.nodes.iter_mut().enumerate())
                .filter(|(index, node)| node.free_count > 0 && Some(*index) != avoid);
            let best =
                usable.min_by_key(|(_, node)| best_fit_key(node.free_count as usize, wanted));
            let Some((node, state)) = best else { break };
            let taken = state.take(wanted.min(state.free_count as usize));
            cores.extend(taken.into_iter().map(|index| PoolCore { node, index }));
        }
        self.free -= cores.len() as u32;
        cores.sort_unstable();
        cores
    }

    pub(super) fn release(&mut self, cores: &[PoolCore]) {
        for core in cores {
            if !self.is_lost(core.node) {
                self.nodes[core.node].release(core.index);
                self.free += 1;
            }
        }
    }

    pub(super) fn lose(&mut self, node: usize) {
        let node = &mut self.nodes[node];
        (node.is_lost, node.free_count) = (true, 0);
        self.recount();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(cores: &[PoolCore]) -> Vec<(usize, usize)> {
        cores.iter().map(|core| (core.node, core.index)).collect()
    }

    #[test]
    fn a_task_stays_on_one_socket_if_it_can() {
        let mut pool = CorePool::new([vec![0, 0, 0, 1, 1, 1]], false);
        assert_eq!(places(&pool.take(2, None)), [(0, 0), (0, 1)]);
        assert_eq!(places(&pool.take(2, None)), [(0, 3), (0, 4)]);
        assert_eq!(places(&pool.take(2, None)), [(0, 2), (0, 5)]);
    }

    #[test]
    fn narrow_tasks_fill_one_node_and_leave_another_whole() {
        let mut pool = CorePool::new([vec![0; 4], vec![0; 4]], true);
        assert!((0..4).all(|_| pool.take(1, None)[0].node == 0));
        assert_eq!(pool.room_on_a_node(None), 4);
    }

    #[test]
    fn freed_cores_merge() {
        let mut pool = CorePool::new([vec![0; 7]], false);
        let parts = [3, 1, 3].map(|count| pool.take(count, None));
        for part in &parts {
            pool.release(part);
        }
        assert_eq!(pool.take(7, None).len(), 7);
    }

    #[test]
    fn a_lost_node_gives_nothing_back() {
        let mut pool = CorePool::new([vec![0; 2], vec![0; 2]], true);
        let cores = pool.take(3, None);
        pool.lose(0);
        pool.release(&cores);
        assert_eq!((pool.size(), pool.free(), pool.widest()), (2, 2, 2));
    }
}

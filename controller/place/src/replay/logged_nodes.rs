//! The nodes that a log's jobs really had, and what those cost.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use super::{Replay, ReplayOutcome, millis};
use crate::cost::{Fabric, LeafLayout};
use crate::hostlist;
use crate::occupancy::{NodeUse, Occupancy};
use crate::profile::CommClass;
use crate::topology::{NodeId, Topology};
use crate::workload::WorkloadRecord;

#[derive(Clone, Debug)]
pub(super) struct LoggedNodes {
    pub start: f64,
    /// In the order of the host list, which is that of the ranks.
    nodes: Vec<NodeId>,
}

impl LoggedNodes {
    /// `None` unless the job ran, and the log has all its nodes on one network of `topology`.
    pub fn of(topology: &Topology, record: &WorkloadRecord) -> Option<Self> {
        let (start, list) = record.placed.as_ref().filter(|_| record.is_usable())?;
        let names = hostlist::expand(list).ok()?;
        let nodes: Vec<_> = names.iter().map(|name| topology.node(name)).collect::<Option<_>>()?;
        let is_connected = nodes.iter().all(|&it| topology.distance(nodes[0], it).is_some());
        let is_distinct = HashSet::<&NodeId>::from_iter(&nodes).len() == nodes.len();
        (is_connected && is_distinct && !nodes.is_empty()).then_some(Self { start: *start, nodes })
    }
}

/// The indices of the one-node jobs that started beside another. A replay gives every job whole nodes,
/// so with them it would have a fuller cluster than the real one.
pub(super) fn sharing_a_node(
    topology: &Topology,
    log: &[WorkloadRecord],
    logged: &[Option<LoggedNodes>],
) -> HashSet<usize> {
    let mut jobs = Vec::from_iter(
        logged.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?))),
    );
    jobs.sort_by_key(|(_, job)| millis(job.start));
    let (mut sharing, mut busy_until) = (HashSet::new(), vec![f64::MIN; topology.nodes().len()]);
    for (index, LoggedNodes { start, nodes }) in jobs {
        if matches!(nodes[..], [node] if busy_until[node.index()] > *start) {
            sharing.insert(index);
            continue;
        }
        for node in nodes {
            let until = &mut busy_until[node.index()];
            *until = until.max(start + log[index].run_time);
        }
    }
    sharing
}

impl Replay<'_> {
    /// Whether the jobs have the nodes that the log gives them. Either all do, or none.
    pub fn has_logged_nodes(&self) -> bool {
        self.jobs.first().is_some_and(|job| job.logged.is_some())
    }

    /// The jobs' indices by their real starts, or else in the log's order.
    pub(super) fn by_logged_start(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.jobs.len());
        order.sort_by_key(|&index| self.jobs[index].logged.as_ref().map(|it| millis(it.start)));
        order
    }

    /// What each job cost on the nodes that it really had, if the log gives them.
    pub fn as_placed(&self) -> Option<Vec<ReplayOutcome>> {
        let mut cluster = Occupancy::idle(self.topology);
        let mut outcomes = vec![ReplayOutcome::default(); self.jobs.len()];
        // Jobs can share a node, which communicates for as long as one of them does.
        let mut comm_jobs = vec![0_u32; self.topology.nodes().len()];
        let mut running = BinaryHeap::<Reverse<(_, &[NodeId])>>::new();
        for index in self.by_logged_start() {
            let job = &self.jobs[index];
            let (LoggedNodes { start, nodes }, profile) =
                (job.logged.as_ref()?, job.request.profile);
            while let Some(&Reverse((_, ended))) =
                running.peek().filter(|it| it.0.0 <= millis(*start))
            {
                ended.iter().for_each(|node| comm_jobs[node.index()] -= 1);
                cluster.set(
                    ended.iter().copied().filter(|it| comm_jobs[it.index()] == 0),
                    NodeUse::Free,
                );
                running.pop();
            }
            let is_comm = profile.class == CommClass::Comm;
            // The layout counts a comm job's nodes itself.
            cluster.set(nodes.iter().copied().filter(|_| is_comm), NodeUse::Free);
            let cost = LeafLayout::of(&cluster, nodes, profile.class)
                .cost(profile.pattern, Fabric::FatTree);
            let run_time = job.record.run_time;
            outcomes[index] = ReplayOutcome { start: *start, run_time, cost };
            if is_comm {
                nodes.iter().for_each(|node| comm_jobs[node.index()] += 1);
                cluster.set(nodes.iter().copied(), NodeUse::Communicating);
                running.push(Reverse((millis(start + run_time), nodes)));
            }
        }
        Some(outcomes)
    }
}

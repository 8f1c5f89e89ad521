//! The nodes that a job was given, and their records in the hop and switch logs.

use std::fmt;

use super::allocator::Algorithm;
use crate::cost::{Fabric, LeafLayout};
use crate::hostlist;
use crate::occupancy::Occupancy;
use crate::profile::{CommPattern, CommProfile};
use crate::topology::{NodeId, SwitchId, Topology};

/// The nodes that a job gets.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeAllocation<'t> {
    /// The nodes in rank order. `cost` holds only if the launcher keeps this order.
    pub nodes: Vec<NodeId>,
    /// The same nodes, grouped by leaf.
    pub layout: LeafLayout<'t>,
    /// The layout's cost under the job's pattern.
    pub cost: f64,
    /// The switch beneath which the nodes were chosen.
    pub scope: SwitchId,
    /// The algorithm that chose the nodes.
    pub algorithm: Algorithm,
    /// Why these nodes were chosen, as a phrase for the user.
    pub reason: String,
}

impl<'t> NodeAllocation<'t> {
    /// The same nodes with the ranks in the order of their names, as `srun` has them.
    pub fn in_name_order(mut self, before: &Occupancy<'t>, profile: CommProfile) -> Self {
        self.nodes.sort_unstable();
        self.layout = LeafLayout::of(before, &self.nodes, profile.class);
        self.cost = self.layout.cost(profile.pattern, Fabric::FatTree);
        self
    }

    /// The nodes as a host list, in rank order.
    pub fn hostlist(&self, topology: &Topology) -> String {
        hostlist::compress(self.nodes.iter().map(|&node| topology.name(node)))
    }

    /// The job's line in the hop log: its cost under four patterns, two of them on both fabrics.
    pub fn hop_record(&self, job: &LoggedJob) -> String {
        let costs = [
            (CommPattern::Rhvd, Fabric::FatTree),
            (CommPattern::Rhvd, Fabric::PlainTree),
            (CommPattern::Rd, Fabric::FatTree),
            (CommPattern::Rd, Fabric::PlainTree),
            (CommPattern::Binomial, Fabric::FatTree),
            (CommPattern::Ring, Fabric::FatTree),
        ];
        let costs =
            costs.map(|(pattern, fabric)| format!("{:.6}", self.layout.cost(pattern, fabric)));
        format!("{job} {}\n", costs.join(" "))
    }

    /// The job's five lines in the switch log: a heading, then each leaf's index, the nodes
    /// taken, its communicating nodes and its size.
    pub fn switch_record(&self, job: &LoggedJob) -> String {
        let leaves = self.layout.leaves();
        let columns: Vec<[u32; 4]> = leaves
            .iter()
            .map(|run| [run.leaf.index() as u32, run.nodes, run.comm, run.size])
            .collect();
        let mut record = format!("{job} {}\n", leaves.len());
        for row in 0..4 {
            let cells: Vec<String> = columns.iter().map(|column| column[row].to_string()).collect();
            record.extend([&cells.join(" "), "\n"]);
        }
        record
    }
}

/// How the hop and switch logs name a job.
#[derive(Clone, Copy, Debug)]
pub struct LoggedJob<'a> {
    /// The job's name. It is logged as one word.
    pub name: &'a str,
    /// The job's id.
    pub id: u64,
    /// The job's profile, logged in the form of a Slurm comment such as `1:2`.
    pub profile: CommProfile,
}

impl fmt::Display for LoggedJob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = self.name.replace(|c: char| !(c.is_ascii_graphic() || c.is_alphanumeric()), "_");
        write!(f, "{} {} {}", if word.is_empty() { "_" } else { &word }, self.id, self.profile)
    }
}

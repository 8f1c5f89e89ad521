//! Slurm's best fit, and the three algorithms of Mishra, Agrawal and Malakar.
//!
//! Every sort is stable, so that ties go to the switch that the file defines first.

use std::cmp::{Ordering, Reverse};

use super::request::{LeafChoice, NodeRequest, Take};
use crate::cost::{self, LeafRun, TOLERANCE};
use crate::occupancy::{LeafCounts, Load};
use crate::profile::CommClass;
use crate::topology::SwitchId;

type LeafWithLoad = (SwitchId, Load);

/// The switch under which a job's nodes are chosen: the lowest that can hold the job and, among
/// those, the one with the fewest free nodes.
pub(super) struct SwitchScope<'a> {
    pub cluster: LeafCounts<'a>,
    pub request: NodeRequest,
    pub switch: SwitchId,
    /// The switch's leaves that have a free node, in file order.
    leaves: Vec<LeafWithLoad>,
}

impl<'a> SwitchScope<'a> {
    pub fn find(cluster: LeafCounts<'a>, request: NodeRequest) -> Option<Self> {
        let topology = cluster.topology;
        let (.., switch) = (topology.switches())
            .map(|(id, switch)| (switch.level, cluster.free_under(id), id))
            .filter(|&(_, free, _)| free >= request.nodes && request.nodes > 0)
            .min()?;
        let leaves = topology.switch(switch).leaves.iter().map(|&leaf| (leaf, cluster.load(leaf)));
        let leaves = leaves.filter(|(_, load)| load.free > 0).collect();
        Some(Self { cluster, request, switch, leaves })
    }

    pub fn best_fit(&self) -> LeafChoice {
        let takes = self.fill_by(|a, b| a.free.cmp(&b.free));
        self.choice(takes, "the leaves with the fewest free nodes are filled first")
    }

    pub fn greedy(&self) -> LeafChoice {
        if self.request.profile.class == CommClass::Compute {
            let takes = self.fill_by(|a, b| by_ratio(b, a));
            return self.choice(takes, "a compute job fills the most contended leaves first");
        }
        let leaves = self.sorted_by(|a, b| by_ratio(a, b).then(a.comm.cmp(&b.comm)));
        let (mut takes, mut needed) = (Vec::new(), self.request.nodes);
        for mut rest in leaves.chunk_by(|a, b| by_ratio(&a.1, &b.1).is_eq()) {
            while let Some((&(leaf, load), others)) = rest.split_first() {
                if let Some(&(last, _)) = rest.iter().find(|(_, load)| load.free >= needed) {
                    takes.push((last, needed));
                    return self.choice(takes, "the least contended leaves are filled first");
                }
                takes.push((leaf, load.free));
                needed -= load.free;
                rest = others;
            }
        }
        unreachable!("the scope has enough free nodes")
    }

    pub fn balanced(&self) -> LeafChoice {
        if self.request.profile.class == CommClass::Compute {
            let takes =
                self.fill_by(|a, b| (a.free, Reverse(a.comm)).cmp(&(b.free, Reverse(b.comm))));
            return self.choice(takes, "a compute job fills the fullest leaves first");
        }
        let leaves = self.sorted_by(|a, b| b.free.cmp(&a.free).then(a.comm.cmp(&b.comm)));
        let (mut share, mut needed) = (self.request.nodes, self.request.nodes);
        let mut takes = Vec::new();
        for &(leaf, load) in &leaves {
            while share > load.free {
                share /= 2;
            }
            takes.push((leaf, share.min(needed)));
            needed -= share.min(needed);
        }
        for ((_, taken), (_, load)) in takes.iter_mut().zip(&leaves).rev() {
            let more = (load.free - *taken).min(needed);
            *taken += more;
            needed -= more;
        }
        takes.retain(|&(_, taken)| taken > 0);
        self.choice(takes, "the job is halved until its parts fit on the emptiest leaves")
    }

    pub fn adaptive(&self) -> LeafChoice {
        let (greedy, balanced) = (self.greedy(), self.balanced());
        let (of_greedy, of_balanced) = (self.cost(&greedy.takes), self.cost(&balanced.takes));
        let (advantage, rule) = match self.request.profile.class {
            CommClass::Comm => (of_balanced - of_greedy, "takes the cheaper"),
            CommClass::Compute => {
                (of_greedy - of_balanced, "takes the more expensive, as it is a compute job")
            }
        };
        let takes = if advantage > TOLERANCE { greedy.takes } else { balanced.takes };
        let costs = format!("greedy costs {of_greedy:.2} and balanced {of_balanced:.2}");
        self.choice(takes, &format!("{costs}, and the job {rule}"))
    }

    fn cost(&self, takes: &[Take]) -> f64 {
        let profile = self.request.profile;
        let run = |&(leaf, nodes): &Take| LeafRun::new(self.cluster, leaf, nodes, profile.class);
        let runs: Vec<LeafRun> = takes.iter().map(run).collect();
        cost::cost(self.cluster.topology, &runs, profile.pattern)
    }

    fn choice(&self, takes: Vec<Take>, reason: &str) -> LeafChoice {
        let is_leaf = self.cluster.topology.switch(self.switch).level == 0;
        let reason =
            if is_leaf { "it is the fullest leaf that holds the whole job" } else { reason };
        LeafChoice { takes, scope: self.switch, reason: reason.to_owned() }
    }

    fn sorted_by(&self, order: impl Fn(&Load, &Load) -> Ordering) -> Vec<LeafWithLoad> {
        let mut leaves = self.leaves.clone();
        leaves.sort_by(|a, b| order(&a.1, &b.1));
        leaves
    }

    fn fill_by(&self, order: impl Fn(&Load, &Load) -> Ordering) -> Vec<Take> {
        let mut needed = self.request.nodes;
        let takes = self.sorted_by(order).into_iter().map(|(leaf, load)| {
            let taken = load.free.min(needed);
            needed -= taken;
            (leaf, taken)
        });
        takes.take_while(|&(_, taken)| taken > 0).collect()
    }
}

/// Compares communication ratios, `comm/busy + busy/size`, as exact fractions.
fn by_ratio(a: &Load, b: &Load) -> Ordering {
    let fraction = |load: &Load| {
        let [size, busy, comm] = [load.size, load.size - load.free, load.comm].map(u128::from);
        (comm * size + busy * busy, (busy * size).max(1))
    };
    let ((a, over_a), (b, over_b)) = (fraction(a), fraction(b));
    (a * over_b).cmp(&(b * over_a))
}

//! The free cores and memory of nodes, and whether a job fits in them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use lockstep_model::Needs;

use super::job::JobPart;
use super::node::{NodeIndex, NodeRecord};

/// The most jobs that may be put on one core.
pub const MAX_SHARING: u16 = 8;

/// One node's cores and memory, and how much of them jobs have taken.
#[derive(Clone, Debug, Default)]
pub(super) struct NodeCapacity {
    /// The name's length and the name. It breaks ties so that n2 sorts before n10.
    name: (usize, Arc<str>),
    /// The logical numbers of the cores, ascending.
    cores: Vec<u32>,
    /// The number of jobs on each core. A job that must be alone counts as [`MAX_SHARING`].
    load: Vec<u16>,
    /// `counts[n]` is the number of cores that have `n` jobs.
    counts: [u32; MAX_SHARING as usize],
    memory: u64,
    pub(super) used: u64,
    /// The memory charged for each core of a job with no `--mem`. At this rate the memory runs out
    /// just when every core is fully shared.
    default_memory: u64,
    only_user: Option<u32>,
    /// Whether the node takes new jobs.
    pub(super) open: bool,
}

/// The properties of a job that decide where it fits.
pub(super) struct JobDemand<'a> {
    pub(super) needs: &'a Needs,
    pub(super) uid: u32,
    pub(super) is_alone: bool,
    pub(super) only: Option<BTreeSet<NodeIndex>>,
}

/// What to assume when asking whether a job would fit. Each variant includes the earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Assume {
    Nothing,
    MemoryIsFree,
    CoresAreFree,
    NodesAreOpen,
}

impl NodeCapacity {
    pub(super) fn new(
        NodeRecord { name, hardware, only_user, .. }: &NodeRecord,
        share: u16,
    ) -> Self {
        let (name, only_user) = ((name.len(), name.as_str().into()), *only_user);
        let cores: Vec<u32> = hardware.cores.iter().map(|core| core.index).collect();
        let default_memory = hardware.memory_bytes / (cores.len() as u64 * u64::from(share)).max(1);
        let (load, memory) = (vec![0; cores.len()], hardware.memory_bytes);
        Self { name, cores, load, memory, default_memory, only_user, ..Self::default() }.recounted()
    }

    fn recounted(mut self) -> Self {
        self.recount();
        self
    }

    fn recount(&mut self) {
        self.counts = Default::default();
        for &load in &self.load {
            if let Some(count) = self.counts.get_mut(usize::from(load)) {
                *count += 1;
            }
        }
    }

    pub(super) fn busy_cores(&self) -> u32 {
        self.cores.len() as u32 - self.counts[0]
    }

    pub(super) fn take(&mut self, part: &JobPart, is_alone: bool) {
        self.used = self.used.saturating_add(part.memory_bytes);
        self.shift(part, is_alone, u16::saturating_add);
    }

    pub(super) fn give_back(&mut self, part: &JobPart, is_alone: bool) {
        self.used = self.used.saturating_sub(part.memory_bytes);
        self.shift(part, is_alone, u16::saturating_sub);
    }

    fn shift(&mut self, part: &JobPart, is_alone: bool, by: fn(u16, u16) -> u16) {
        for at in part.cores.iter().filter_map(|core| self.cores.binary_search(core).ok()) {
            self.load[at] = by(self.load[at], if is_alone { MAX_SHARING } else { 1 });
        }
        self.recount();
    }

    /// The capacity that is free both in `self` and in `other`, the same node at another time.
    pub(super) fn and(&self, other: &Self) -> Self {
        let load = self.load.iter().zip(&other.load).map(|(&a, &b)| a.max(b)).collect();
        Self { load, used: self.used.max(other.used), ..self.clone() }.recounted()
    }

    /// How many ranks fit, if no core is to have more than `level` jobs.
    fn ranks_that_fit(&self, demand: &JobDemand, level: u16, assume: Assume) -> u32 {
        let JobDemand { needs, uid, is_alone, .. } = demand;
        let all = self.cores.len() as u32;
        let level = if *is_alone { 1 } else { level.into() };
        let free =
            if assume >= Assume::CoresAreFree { all } else { self.counts[..level].iter().sum() };
        let is_open = self.open || assume >= Assume::NodesAreOpen;
        if !is_open
            || self.only_user.is_some_and(|only| only != *uid)
            || needs.exclusive && free < all
        {
            return 0;
        }
        let spare =
            self.memory.saturating_sub(if assume >= Assume::MemoryIsFree { 0 } else { self.used });
        let cores = match needs.memory_bytes {
            Some(bytes) if bytes > spare => 0,
            Some(_) => free,
            None => spare
                .checked_div(self.default_memory)
                .map_or(free, |most| most.min(free.into()) as u32),
        };
        (cores / needs.cores_per_task()).min(needs.ranks_per_node.unwrap_or(u32::MAX))
    }

    fn allocate(&self, index: NodeIndex, ranks: u32, needs: &Needs) -> JobPart {
        let count =
            if needs.exclusive { usize::MAX } else { (ranks * needs.cores_per_task()) as usize };
        let mut by_load: Vec<(u16, u32)> =
            self.load.iter().copied().zip(self.cores.clone()).collect();
        by_load.sort_unstable();
        let mut cores: Vec<u32> = by_load.into_iter().take(count).map(|(_, core)| core).collect();
        cores.sort_unstable();
        let memory_bytes = needs.memory_bytes.unwrap_or(self.default_memory * cores.len() as u64);
        JobPart { index, ranks, cores, memory_bytes, ..JobPart::default() }
    }
}

/// The capacity of every node, now or at a future time.
pub(super) struct ClusterCapacity<'a>(pub(super) Vec<&'a NodeCapacity>);

impl ClusterCapacity<'_> {
    /// Returns the usable nodes with the ranks that fit on each, most first, and the number of nodes
    /// that the job needs. `None` if the job does not fit.
    fn usable_nodes(
        &self,
        demand: &JobDemand,
        level: u16,
        assume: Assume,
    ) -> Option<(Vec<(NodeIndex, u32)>, usize)> {
        let allowed =
            |(index, _): &(usize, _)| demand.only.as_ref().is_none_or(|it| it.contains(index));
        let capacities = self.0.iter().enumerate().filter(allowed);
        let fitting =
            capacities.map(|(index, node)| (index, node.ranks_that_fit(demand, level, assume)));
        let mut usable: Vec<_> = fitting.filter(|&(_, capacity)| capacity > 0).collect();
        usable.sort_by_key(|&(_, capacity)| Reverse(capacity));
        let mut sum = 0_u32;
        let fewest = 1 + usable.iter().position(|&(_, capacity)| {
            sum = sum.saturating_add(capacity);
            sum >= demand.needs.tasks()
        })?;
        let count = demand.needs.nodes.map_or(fewest, |nodes| nodes as usize);
        (fewest..=usable.len()).contains(&count).then_some((usable, count))
    }

    pub(super) fn would_fit(&self, demand: &JobDemand, share: u16, assume: Assume) -> bool {
        self.usable_nodes(demand, share, assume).is_some()
    }

    /// Divides a job into parts, sharing cores as little as possible. `choose` gets the candidate
    /// nodes, best first, and the number to pick.
    pub(super) fn fit(
        &self,
        demand: &JobDemand,
        share: u16,
        choose: impl FnOnce(&[NodeIndex], usize) -> Option<Vec<NodeIndex>>,
    ) -> Option<Vec<JobPart>> {
        let ((usable, count), level) = (1..=share)
            .find_map(|level| Some((self.usable_nodes(demand, level, Assume::Nothing)?, level)))?;
        let mut left = demand.needs.tasks();
        let ample =
            usable.partition_point(|&(_, capacity)| capacity >= left.div_ceil(count as u32));
        let mut candidates = usable[..ample.max(count)].to_vec();
        // Idle nodes are kept whole for large jobs; once cores are shared, the load is spread.
        candidates.sort_by_key(|&(index, capacity)| match level {
            1 => (capacity, &self.0[index].name),
            _ => (
                u32::MAX - self.0[index].counts[..usize::from(level) - 1].iter().sum::<u32>(),
                &self.0[index].name,
            ),
        });
        let candidates: Vec<NodeIndex> = candidates.into_iter().map(|(index, _)| index).collect();
        let chosen = choose(&candidates, count)?;
        let distinct: BTreeSet<&NodeIndex> = chosen.iter().collect();
        let is_valid = chosen.len() == count
            && candidates.iter().filter(|it| distinct.contains(it)).count() == count;
        let chosen = if is_valid { &chosen[..] } else { &candidates[..count] };

        // The smallest nodes get their ranks first, so that the largest can take the remainder.
        let capacity =
            |at: usize| self.0[chosen[at]].ranks_that_fit(demand, level, Assume::Nothing);
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by_cached_key(|&at| capacity(at));
        let mut parts = vec![JobPart::default(); count];
        for (done, at) in order.into_iter().enumerate() {
            let ranks = capacity(at).min(left.div_ceil((count - done) as u32));
            left -= ranks;
            parts[at] = self.0[chosen[at]].allocate(chosen[at], ranks, demand.needs);
        }
        Some(parts)
    }
}

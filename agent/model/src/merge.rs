//! Merges the totals of a job's nodes into totals of the whole job.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Add;

use crate::summary::NodeCoverage;
use crate::totals::{JobTotals, RankTotals, WorldName};

#[derive(Default)]
struct MergedWorld {
    name: WorldName,
    ranks: BTreeMap<u32, Vec<RankTotals>>,
}

impl MergedWorld {
    /// Whether `ranks` can belong here: each is new, or is a process that an earlier agent saw too.
    fn takes(&self, ranks: &[RankTotals]) -> bool {
        let is_resumed = |rank: &RankTotals, known: &RankTotals| {
            self.name.key.is_some() && (&rank.host, rank.pid) == (&known.host, known.pid)
        };
        let fits = |rank: &RankTotals| {
            self.ranks.get(&rank.rank).is_none_or(|it| it.iter().any(|it| is_resumed(rank, it)))
        };
        ranks.iter().all(fits)
    }

    fn add(&mut self, mut name: WorldName, ranks: Vec<RankTotals>) {
        self.name.size = self.name.size.max(name.size);
        self.name.steps.append(&mut name.steps);
        for rank in ranks {
            // A rank's child can have its variables, and be a rank too.
            let same_number = self.ranks.entry(rank.rank).or_insert_with(|| Vec::with_capacity(1));
            let is_earlier = |it: &RankTotals| self.name.key.is_some() && it.pid == rank.pid;
            let earlier = same_number.iter().position(is_earlier).map(|it| same_number.remove(it));
            same_number.push(earlier.into_iter().fold(rank, RankTotals::across_restart));
        }
    }

    fn start_unix_s(&self) -> Option<f64> {
        self.ranks.values().flatten().filter_map(RankTotals::start_unix_s).reduce(f64::min)
    }
}

impl JobTotals {
    /// Merges the totals of all nodes. The coverage is uncertain if it took a guess to tell which
    /// ranks were in the same world.
    ///
    /// Worlds are matched by their keys. Among those that have none, a node's next world is matched
    /// with the next merged world that lacks its ranks, which is right if every launch used every
    /// node.
    pub fn merge(mut nodes: Vec<Self>) -> (Self, NodeCoverage) {
        nodes.sort_by_key(|node| Reverse(node.unnamed_worlds()));
        let counts: BTreeSet<usize> =
            nodes.iter().map(Self::unnamed_worlds).filter(|&it| it > 0).collect();
        let (mut all, mut worlds) = (Self::default(), Vec::<MergedWorld>::new());
        let mut by_key = BTreeMap::<Option<String>, Vec<usize>>::new();
        for mut node in nodes {
            let mut next = BTreeMap::new();
            for (name, ranks) in node.take_worlds() {
                let candidates = by_key.entry(name.key.clone()).or_default();
                let nth: &mut usize = next.entry(name.key.clone()).or_default();
                while candidates.get(*nth).is_some_and(|&index| !worlds[index].takes(&ranks)) {
                    *nth += 1;
                }
                if *nth == candidates.len() {
                    candidates.push(worlds.len());
                    let name = WorldName { key: name.key.clone(), ..WorldName::default() };
                    worlds.push(MergedWorld { name, ranks: BTreeMap::new() });
                }
                worlds[candidates[*nth]].add(name, ranks);
                *nth += 1;
            }
            all.unobserved.append(&mut node.unobserved);
            all.program = all.program.or(node.program);
            all.mpi_version = all.mpi_version.or(node.mpi_version);
            all.allocated_cores = all.allocated_cores.max(node.allocated_cores);
            all.route = all.route.or(node.route);
            all.world_size = all.world_size.max(node.world_size);
            all.lending = all.lending.into_iter().chain(node.lending).reduce(Add::add);
            all.agent_cpu_s += node.agent_cpu_s;
        }
        if !by_key.contains_key(&None) {
            worlds.sort_by_cached_key(|world| world.start_unix_s().map(|it| (it * 1e6) as u64));
        }
        all.ranks.reserve_exact(worlds.iter().map(|world| world.ranks.len()).sum());
        for (world, MergedWorld { name, ranks }) in (0..).zip(worlds) {
            all.ranks
                .extend(ranks.into_values().flatten().map(|rank| RankTotals { world, ..rank }));
            all.world_names.push(name);
        }
        let is_sure = counts.iter().all(|&count| count == all.unnamed_worlds());
        (all, if is_sure { NodeCoverage::All } else { NodeCoverage::Uncertain })
    }

    fn unnamed_worlds(&self) -> usize {
        let key =
            |ranks: &[RankTotals]| self.world_names.get(ranks[0].world as usize)?.key.as_ref();
        self.worlds().filter(|ranks| key(ranks).is_none()).count()
    }

    fn take_worlds(&mut self) -> impl Iterator<Item = (WorldName, Vec<RankTotals>)> {
        let mut worlds = BTreeMap::<u32, Vec<RankTotals>>::new();
        for rank in std::mem::take(&mut self.ranks) {
            worlds.entry(rank.world).or_default().push(rank);
        }
        let name = |world: u32| self.world_names.get(world as usize).cloned().unwrap_or_default();
        worlds.into_iter().map(move |(world, ranks)| (name(world), ranks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(nodes: &[&[(u32, u32)]]) -> (Vec<(u32, u32)>, NodeCoverage) {
        let node = |ranks: &&[(u32, u32)]| {
            let ranks =
                ranks.iter().map(|&(world, rank)| RankTotals { world, rank, ..Default::default() });
            JobTotals { ranks: ranks.collect(), ..JobTotals::default() }
        };
        let (all, coverage) = JobTotals::merge(nodes.iter().map(node).collect());
        (all.ranks.iter().map(|rank| (rank.world, rank.rank)).collect(), coverage)
    }

    #[test]
    fn launches_on_every_node_line_up() {
        let both = merge(&[&[(0, 1), (1, 1)], &[], &[(0, 0), (1, 0)]]);
        assert_eq!(both, (vec![(0, 0), (0, 1), (1, 0), (1, 1)], NodeCoverage::All));
    }

    /// One rank of the world with this key.
    fn part(key: &str, rank: u32, pid: u32, started_at: f64) -> JobTotals {
        let started_at = Some(started_at);
        JobTotals {
            ranks: vec![RankTotals { rank, pid, started_at, wall_s: 4.0, ..Default::default() }],
            world_names: vec![WorldName { key: Some(key.into()), ..WorldName::default() }],
            ..JobTotals::default()
        }
    }

    #[test]
    fn keys_match_worlds_whatever_nodes_they_used() {
        let parts = vec![part("b", 1, 1, 20.0), part("a", 0, 2, 10.0), part("b", 0, 3, 20.0)];
        let (all, coverage) = JobTotals::merge(parts);
        let pids = Vec::from_iter(all.ranks.iter().map(|rank| (rank.world, rank.pid)));
        assert_eq!((pids, coverage), (vec![(0, 2), (1, 3), (1, 1)], NodeCoverage::All));
        assert!(all.world_keys().eq(["a", "b"]));
    }

    #[test]
    fn a_key_that_comes_again_is_a_new_world_unless_the_process_is_the_same() {
        let walls = |pid| {
            let (all, _) = JobTotals::merge(vec![part("a", 0, 1, 10.0), part("a", 0, pid, 15.0)]);
            Vec::from_iter(all.ranks.iter().map(|rank| (rank.world, rank.wall_s)))
        };
        assert_eq!([walls(2), walls(1)], [vec![(0, 4.0), (1, 4.0)], vec![(0, 9.0)]]);
    }

    #[test]
    fn separate_launches_are_kept_apart_and_called_a_guess() {
        assert_eq!(merge(&[&[(0, 0)], &[(0, 0)]]), (vec![(0, 0), (1, 0)], NodeCoverage::Uncertain));
        assert_eq!(merge(&[&[(0, 0), (1, 0)], &[(0, 1)]]).1, NodeCoverage::Uncertain);
    }
}

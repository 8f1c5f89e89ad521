//! One job's totals from those of its nodes.

use std::collections::BTreeSet;

use crate::JobTotals;

impl JobTotals {
    /// Joins nodes' totals, and says whether it is sure which ranks were in the same world.
    ///
    /// Each node counts the worlds that it saw. So a node's next world is taken to be the next in
    /// which its ranks are missing, which is right if every launch used every node.
    pub fn merge(mut parts: Vec<Self>) -> (Self, bool) {
        let worlds_of = |part: &Self| part.ranks.chunk_by(|a, b| a.world == b.world).count();
        parts.sort_by_key(|part| std::cmp::Reverse(worlds_of(part)));
        let counts: BTreeSet<usize> = parts.iter().map(worlds_of).filter(|&it| it > 0).collect();
        let (mut all, mut seen) = (Self::default(), BTreeSet::new());
        for mut part in parts {
            let mut world = 0;
            for ranks in part.ranks.chunk_by_mut(|a, b| a.world == b.world) {
                while ranks.iter().any(|rank| seen.contains(&(world, rank.rank))) {
                    world += 1;
                }
                seen.extend(ranks.iter().map(|rank| (world, rank.rank)));
                ranks.iter_mut().for_each(|rank| rank.world = world);
                world += 1;
            }
            all.ranks.append(&mut part.ranks);
            all.unobserved.append(&mut part.unobserved);
            all.program = all.program.or(part.program);
            all.route = all.route.or(part.route);
            all.world_size = all.world_size.max(part.world_size);
            all.agent_cpu_s += part.agent_cpu_s;
        }
        all.ranks.sort_by_key(|rank| (rank.world, rank.rank));
        let is_sure = counts.iter().all(|&count| count == worlds_of(&all));
        (all, is_sure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RankTotals;

    fn merge(nodes: &[&[(u32, u32)]]) -> (Vec<(u32, u32)>, bool) {
        let node = |ranks: &&[(u32, u32)]| {
            let ranks =
                ranks.iter().map(|&(world, rank)| RankTotals { world, rank, ..Default::default() });
            JobTotals { ranks: ranks.collect(), ..JobTotals::default() }
        };
        let (all, is_sure) = JobTotals::merge(nodes.iter().map(node).collect());
        (all.ranks.iter().map(|rank| (rank.world, rank.rank)).collect(), is_sure)
    }

    #[test]
    fn launches_on_every_node_line_up() {
        let both = merge(&[&[(0, 1), (1, 1)], &[], &[(0, 0), (1, 0)]]);
        assert_eq!(both, (vec![(0, 0), (0, 1), (1, 0), (1, 1)], true));
    }

    #[test]
    fn separate_launches_are_kept_apart_and_called_a_guess() {
        assert_eq!(merge(&[&[(0, 0)], &[(0, 0)]]), (vec![(0, 0), (1, 0)], false));
        assert!(!merge(&[&[(0, 0), (1, 0)], &[(0, 1)]]).1);
    }
}

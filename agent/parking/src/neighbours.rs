//! Which of a node's ranks exchange messages.

use std::collections::BTreeSet;

/// For each of a job's ranks on a node, by its index: the ranks that it sends to or receives from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Neighbours {
    /// Empty where nothing is known, and any rank may then be a neighbour.
    local: Vec<Vec<usize>>,
    /// The ranks that send to another node.
    remote: BTreeSet<usize>,
}

impl Neighbours {
    /// From each rank's number in its world, and the numbers of the ranks that it has sent to. If
    /// one rank's receivers are not known, it may send to any, so nobody's neighbours are.
    pub fn from_traffic(ranks: &[(u32, Option<BTreeSet<u32>>)]) -> Self {
        let (mut local, mut remote) = (vec![BTreeSet::new(); ranks.len()], BTreeSet::new());
        for (sender, (_, receivers)) in ranks.iter().enumerate() {
            let Some(receivers) = receivers else { return Self::default() };
            let here = (0..ranks.len()).filter(|&it| receivers.contains(&ranks[it].0));
            if here.clone().count() < receivers.len() {
                remote.insert(sender);
            }
            for receiver in here.filter(|&it| it != sender) {
                local[sender].insert(receiver);
                local[receiver].insert(sender);
            }
        }
        Self { local: local.into_iter().map(Vec::from_iter).collect(), remote }
    }

    /// `None` if any rank may be one.
    pub(crate) fn of(&self, rank: usize) -> Option<&[usize]> {
        self.local.get(rank).map(Vec::as_slice).filter(|it| !it.is_empty())
    }

    pub(crate) fn has_remote(&self, rank: usize) -> bool {
        self.remote.contains(&rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_makes_neighbours_of_both_its_ends() {
        let sends = |rank, to: &[u32]| (rank, Some(to.iter().copied().collect()));
        let mut ranks = vec![sends(8, &[8, 9]), sends(9, &[]), sends(10, &[9, 11])];
        let known = Neighbours::from_traffic(&ranks);
        assert_eq!([0, 1, 2].map(|it| known.of(it).unwrap()), [&[1][..], &[0, 2], &[1]]);
        assert_eq!([0, 1, 2].map(|it| known.has_remote(it)), [false, false, true]);
        ranks[1].1 = None;
        assert_eq!(Neighbours::from_traffic(&ranks).of(0), None);
    }
}

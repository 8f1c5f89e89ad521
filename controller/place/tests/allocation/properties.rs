use std::collections::HashSet;

use lockstep_place::cost::{Fabric, LeafLayout};
use lockstep_place::{
    Algorithm, Allocator, CommClass, CommPattern, CommProfile, NodeId, NodeRequest, NodeUse,
    Occupancy, Topology,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::tree;

/// Arbitrary acyclic networks: uneven, with shared children and shared nodes, and possibly
/// disconnected.
fn networks() -> impl Strategy<Value = Topology> {
    let leaves = prop::collection::vec((0..120_u32, 0..20_u32), 1..12);
    let uppers = prop::collection::vec(prop::collection::vec(any::<Index>(), 1..6), 0..8);
    (leaves, uppers).prop_map(|(leaves, uppers)| {
        let mut lines: Vec<String> = leaves
            .iter()
            .map(|(first, more)| format!("Nodes=n[{first}-{}]", first + more))
            .collect();
        for children in uppers {
            let names: Vec<_> =
                children.iter().map(|it| format!("s{}", it.index(lines.len()))).collect();
            lines.push(format!("Switches={}", names.join(",")));
        }
        let lines = lines.iter().enumerate().map(|(id, line)| format!("SwitchName=s{id} {line}\n"));
        Topology::parse(&lines.collect::<String>()).unwrap()
    })
}

/// Requests, each with whether the oldest job ends first.
fn jobs() -> impl Strategy<Value = Vec<(NodeRequest, bool)>> {
    let class = select(&[CommClass::Comm, CommClass::Comm, CommClass::Compute][..]);
    let request =
        (0..40_u32, class, select(&CommPattern::ALL[..])).prop_map(|(nodes, class, pattern)| {
            NodeRequest { nodes, profile: CommProfile { class, pattern } }
        });
    prop::collection::vec((request, any::<bool>()), 1..25)
}

/// Allocates `jobs` in order, checking every allocation. Returns each job's nodes and cost.
fn play(
    topology: &Topology,
    mut allocator: Allocator,
    jobs: &[(NodeRequest, bool)],
) -> Vec<(Vec<NodeId>, f64)> {
    let mut cluster = Occupancy::idle(topology);
    let (mut placed, mut ended) = (Vec::<(Vec<NodeId>, f64)>::new(), 0);
    for &(request, end_one) in jobs {
        if let Some((nodes, _)) = placed.get(ended).filter(|_| end_one) {
            cluster.set(nodes.iter().copied(), NodeUse::Free);
            allocator.end(ended as u64);
            ended += 1;
        }
        let given = allocator.start(placed.len() as u64, request, &cluster);
        assert_eq!(given.is_some(), (1..=cluster.largest_fit()).contains(&request.nodes));
        let Some(given) = given else { continue };
        assert_eq!(given.nodes.len(), request.nodes as usize);
        assert_eq!(given.nodes.iter().collect::<HashSet<_>>().len(), given.nodes.len());
        for &node in &given.nodes {
            assert_eq!(cluster.state(node), NodeUse::Free);
            assert!(topology.switch(given.scope).leaves.contains(&topology.leaf_of(node)));
        }
        cluster.set(given.nodes.iter().copied(), request.profile.class.into());
        placed.push((given.nodes, given.cost));
    }
    placed
}

/// The cost of a comm job on an idle cluster, computed pair by pair from the definition.
fn by_definition(topology: &Topology, nodes: &[NodeId], pattern: CommPattern) -> f64 {
    let leaf = |rank: usize| {
        let leaf = topology.leaf_of(nodes[rank]);
        let comm = nodes.iter().filter(|&&node| topology.leaf_of(node) == leaf).count();
        (leaf, comm as f64, topology.switch(leaf).nodes.len() as f64)
    };
    let hops = |i: usize, j: usize| {
        let ((a, comm_a, size_a), (b, comm_b, size_b)) = (leaf(i), leaf(j));
        let beyond = comm_b / size_b + 0.5 * (comm_a + comm_b) / (size_a + size_b);
        let contention = comm_a / size_a + if a == b { 0.0 } else { beyond };
        f64::from(topology.leaf_distance(a, b).unwrap()) * (1.0 + contention)
    };
    let n = nodes.len();
    let sum = |sends: fn(usize, usize) -> bool, weight: &dyn Fn(usize) -> usize| -> f64 {
        let worst =
            |s| (0..n - s).filter(|&i| sends(i, s)).map(|i| hops(i, i + s)).fold(0.0, f64::max);
        (0..).map(|bit| 1 << bit).take_while(|&s| s < n).map(|s| weight(s) as f64 * worst(s)).sum()
    };
    let (rd, binomial) = (sum(|i, s| i % (2 * s) == 0, &|_| 1), sum(|i, s| i < s, &|_| 1));
    match pattern {
        CommPattern::Rhvd => sum(|i, s| i & s == 0, &|s| n.next_power_of_two() / (2 * s)),
        CommPattern::Rd => rd,
        CommPattern::Binomial => binomial,
        CommPattern::Ring => {
            (n - 1) as f64 * (0..n).map(|i| hops(i, (i + 1) % n)).fold(0.0, f64::max)
        }
        CommPattern::Cmc2d => 0.7 * binomial + 0.3 * rd,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_node_is_given_twice_and_answers_repeat(topology in networks(), jobs in jobs()) {
        let fixed = lockstep_place::Strategy::ALL.map(|it| Allocator::with_strategy(&topology, it));
        for allocator in Algorithm::ALL.map(|it| Allocator::new(&topology, it)).into_iter().chain(fixed) {
            prop_assert_eq!(play(&topology, allocator.clone(), &jobs), play(&topology, allocator, &jobs));
        }
    }

    #[test]
    fn the_cautious_strategy_never_costs_more_than_adaptive(topology in networks(), jobs in jobs()) {
        let cautious = Allocator::with_strategy(&topology, lockstep_place::Strategy::Cautious);
        let adaptive = play(&topology, Allocator::new(&topology, Algorithm::Adaptive), &jobs);
        for (ours, theirs) in play(&topology, cautious, &jobs).iter().zip(&adaptive) {
            prop_assert!(ours.1 <= theirs.1);
            prop_assert_eq!(HashSet::<&NodeId>::from_iter(&ours.0), HashSet::from_iter(&theirs.0));
        }
    }

    #[test]
    fn costing_by_runs_is_costing_by_pairs(
        sizes in prop::collection::vec(1..12_u32, 1..9),
        cuts in prop::collection::vec(any::<(Index, Index)>(), 1..4),
    ) {
        let topology = tree(&sizes, 3);
        let mut nodes: Vec<NodeId> = topology.nodes().collect();
        for (turn, drop) in cuts {
            let count = nodes.len();
            nodes[turn.index(count)..].reverse();
            nodes.truncate(count - drop.index(count) / 4);
        }
        let layout = LeafLayout::of(&Occupancy::idle(&topology), &nodes, CommClass::Comm);
        for pattern in CommPattern::ALL {
            let difference = layout.cost(pattern, Fabric::FatTree) - by_definition(&topology, &nodes, pattern);
            prop_assert!(difference.abs() < 1e-9, "{pattern}");
        }
    }
}

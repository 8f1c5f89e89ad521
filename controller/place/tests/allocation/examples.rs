//! Allocations and costs that were computed independently of this crate.

use lockstep_place::Algorithm::{self, Adaptive, Balanced, Greedy};
use lockstep_place::CommClass::{self, Comm, Compute};
use lockstep_place::cost::{Fabric, LeafLayout};
use lockstep_place::{
    Allocator, CommPattern, CommProfile, LoggedJob, NodeAllocation, NodeId, NodeRequest, Occupancy,
    Strategy, Topology,
};

use crate::{occupied, tree};

fn place<'t>(
    cluster: &Occupancy<'t>,
    nodes: u32,
    profile: CommProfile,
    how: Algorithm,
) -> NodeAllocation<'t> {
    Allocator::new(cluster.topology(), how)
        .start(0, NodeRequest { nodes, profile }, cluster)
        .unwrap()
}

fn of(class: CommClass) -> CommProfile {
    CommProfile { class, pattern: CommPattern::Rhvd }
}

fn shares(layout: &LeafLayout) -> String {
    let shares =
        layout.leaves().into_iter().map(|run| format!("s{}:{}", run.leaf.index(), run.nodes));
    shares.collect::<Vec<_>>().join(" ")
}

fn costs(layout: &LeafLayout) -> [f64; 5] {
    CommPattern::ALL.map(|pattern| (layout.cost(pattern, Fabric::FatTree) * 1e6).round() / 1e6)
}

fn nodes(topology: &Topology, names: &[&str]) -> Vec<NodeId> {
    names.iter().map(|name| topology.node(name).unwrap()).collect()
}

#[test]
fn two_leaves_under_contention() {
    let topology = tree(&[4, 4], 2);
    let cluster = occupied(&topology, &[(2, 2)]);
    let layout = LeafLayout::of(&cluster, &nodes(&topology, &["n2", "n3", "n4", "n5"]), Comm);
    assert_eq!(costs(&layout), [19.5, 15.5, 15.5, 34.5, 15.5]);
    let hops: Vec<f64> = layout.steps(CommPattern::Rhvd).iter().map(|step| step.hops).collect();
    assert_eq!(hops, [4.0, 11.5]);
    assert_eq!(
        [CommPattern::Rhvd, CommPattern::Rd].map(|it| layout.cost(it, Fabric::PlainTree)),
        [21.0, 17.0]
    );
    let inside = LeafLayout::of(&cluster, &nodes(&topology, &["n4", "n5"]), Comm);
    assert_eq!(inside.cost(CommPattern::Rd, Fabric::FatTree), 3.0);
    assert_eq!(costs(&LeafLayout::of(&cluster, &nodes(&topology, &["n4"]), Comm)), [0.0; 5]);
}

#[test]
fn balanced_halves_the_job() {
    let topology = tree(&[160, 150, 100, 80, 70, 50, 40], 7);
    let given = place(&Occupancy::idle(&topology), 512, of(Comm), Balanced);
    assert_eq!(shares(&given.layout), "s0:128 s1:128 s2:64 s3:64 s4:64 s5:32 s6:32");
}

const FOUR_LOADS: [(usize, usize); 4] = [(5, 5), (2, 0), (3, 3), (4, 0)];

#[test]
fn four_busy_leaves() {
    let topology = tree(&[8; 4], 4);
    let cluster = occupied(&topology, &FOUR_LOADS);
    for (class, nodes, algorithm, expected, cost) in [
        (Comm, 8, Algorithm::Default, "s0:3 s2:1 s3:4", [80.5, 27.0, 27.0, 80.5, 27.0]),
        (Comm, 8, Greedy, "s1:6 s3:2", [41.0, 16.0, 16.0, 63.0, 16.0]),
        (Comm, 8, Balanced, "s1:4 s2:4", [33.375, 18.375, 16.875, 76.125, 17.325]),
        (Comm, 16, Balanced, "s1:4 s2:5 s3:4 s0:3", [175.0, 46.0, 31.5, 172.5, 35.85]),
        (Compute, 8, Greedy, "s0:3 s2:5", [63.0, 21.25, 21.25, 63.0, 21.25]),
        (Compute, 8, Balanced, "s0:3 s3:4 s2:1", [49.875, 17.5, 17.5, 63.0, 17.5]),
    ] {
        let layout = place(&cluster, nodes, of(class), algorithm).layout;
        assert_eq!((shares(&layout).as_str(), costs(&layout)), (expected, cost));
    }
}

#[test]
fn adaptive_goes_by_class_and_pattern() {
    let topology = tree(&[8; 4], 4);
    let cluster = occupied(&topology, &FOUR_LOADS);
    for (class, balanced_under) in [(Comm, CommPattern::Rhvd), (Compute, CommPattern::Ring)] {
        for pattern in CommPattern::ALL {
            let nodes =
                |algorithm| place(&cluster, 8, CommProfile { class, pattern }, algorithm).nodes;
            let expected = if pattern == balanced_under { Balanced } else { Greedy };
            assert_eq!(nodes(Adaptive), nodes(expected), "{class:?} {pattern}");
        }
    }
}

#[test]
fn three_levels() {
    let topology = tree(&[4; 4], 2);
    for (algorithm, expected, cost) in [
        (Greedy, "s0:4 s1:4 s2:4", [97.0, 43.0, 43.0, 231.0, 43.0]),
        (Balanced, "s0:3 s1:3 s2:3 s3:3", [212.75, 57.5, 49.5, 189.75, 51.9]),
    ] {
        let layout = place(&Occupancy::idle(&topology), 12, of(Comm), algorithm).layout;
        assert_eq!((shares(&layout).as_str(), costs(&layout)), (expected, cost));
    }
}

#[test]
fn spreading_out_lowers_one_jobs_cost() {
    let topology = tree(&[16; 16], 16);
    let cost = |each: usize| {
        let nodes: Vec<NodeId> =
            topology.nodes().filter(|it| it.index() % 16 < each).take(64).collect();
        costs(&LeafLayout::of(&Occupancy::idle(&topology), &nodes, Comm))[0]
    };
    assert_eq!((cost(16), cost(4)), (282.0, 217.5));
}

#[test]
fn a_job_that_fits_a_leaf_goes_there_whatever_its_contention() {
    let topology = tree(&[8; 4], 4);
    let cluster = occupied(&topology, &FOUR_LOADS);
    for algorithm in [Algorithm::Default, Greedy, Balanced, Adaptive] {
        assert_eq!(place(&cluster, 3, of(Comm), algorithm).hostlist(&topology), "n[5-7]");
    }
}

#[test]
fn search_puts_every_boundary_on_a_power_of_two() {
    let topology = tree(&[10; 9], 3);
    let (cluster, request) =
        (Occupancy::idle(&topology), NodeRequest { nodes: 48, profile: of(Comm) });
    let given =
        Allocator::with_strategy(&topology, Strategy::Packed).start(0, request, &cluster).unwrap();
    assert_eq!(shares(&given.layout), "s0:8 s1:8 s3:8 s4:8 s6:8 s7:8");
    assert!(given.cost < 0.7 * place(&cluster, 48, of(Comm), Adaptive).cost);
}

#[test]
fn the_logs_have_the_columns_of_the_papers_fork() {
    let topology = tree(&[8; 4], 4);
    let profile = "1:2".parse().unwrap();
    let given = place(&occupied(&topology, &FOUR_LOADS), 8, profile, Balanced);
    let job = LoggedJob { name: "my job\n", id: 7, profile };
    assert_eq!(
        given.hop_record(&job),
        "my_job_ 7 1:2 33.375000 34.750000 18.375000 19.750000 16.875000 76.125000\n"
    );
    assert_eq!(given.switch_record(&job), "my_job_ 7 1:2 2\n1 2\n4 4\n4 7\n8 8\n");
}

#[test]
fn only_the_listed_comments_are_valid() {
    assert_eq!("0".parse(), Ok(of(Compute)));
    assert_eq!("1".parse(), Ok(of(Comm)));
    assert_eq!("0:5".parse(), Ok(CommProfile { class: Compute, pattern: CommPattern::Cmc2d }));
    for bad in ["", "2", "1:", "1:0", "1:6", "12", "1:2:3", "1 "] {
        assert!(bad.parse::<CommProfile>().is_err(), "{bad}");
    }
}

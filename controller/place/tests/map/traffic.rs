//! Mapping by traffic, on patterns whose best mapping is known.

use lockstep_place::Topology;
use lockstep_place::map::{MapProgram, MapRequest, TrafficCost, TrafficMatrix};

use crate::{by_host, hosts, rules};

/// A periodic grid whose ranks are numbered at random, with one byte on each edge.
fn shuffled_torus(sides: &[u32]) -> TrafficMatrix {
    let size = sides.iter().product();
    let mut ranks: Vec<u32> = (0..size).collect();
    fastrand::Rng::with_seed(6).shuffle(&mut ranks);
    let (mut flows, mut stride) = (Vec::new(), 1);
    for side in sides {
        for cell in 0..size {
            let at = cell / stride % side;
            let next = cell - at * stride + (at + 1) % side * stride;
            flows.push((ranks[cell as usize], ranks[next as usize], 1));
        }
        stride *= side;
    }
    TrafficMatrix::new(size, flows).unwrap()
}

fn cost(file: &str, how: &str, tree: Option<&str>, traffic: &TrafficMatrix) -> TrafficCost {
    let (hosts, programs) = (hosts(file), [MapProgram::default()]);
    let topology = tree.map(|tree| Topology::parse(tree).unwrap());
    let request = MapRequest::new(&hosts, &programs, rules(how));
    let request = MapRequest { topology: topology.as_ref(), traffic: Some(traffic), ..request };
    request.map().unwrap().saving().unwrap().after
}

#[test]
fn a_shuffled_grid_is_cut_into_cubes() {
    let cubes = |file, sides| cost(file, "slot", None, &shuffled_torus(sides)).between_hosts;
    assert_eq!(cubes("n[1-16] slots=16", &[16, 16]), 16 * 2 * 4);
    assert_eq!(cubes("n[1-8] slots=64", &[8, 8, 8]), 8 * 3 * 16);
    assert_eq!(cubes("n[1-27] slots=8", &[6, 6, 6]), 27 * 3 * 4);
}

#[test]
fn a_ring_crosses_each_border_as_seldom_as_it_can() {
    let tree = "SwitchName=a Nodes=n[1,3]\nSwitchName=b Nodes=n[2,4]\nSwitchName=r Switches=a,b";
    let file = "n[1-4] slots=8 sockets=2 numa=2 cores=4";
    let expected =
        TrafficCost { byte_hops: 12, between_hosts: 4, between_sockets: 4, between_numa_nodes: 8 };
    assert_eq!(cost(file, "slot core", Some(tree), &shuffled_torus(&[32])), expected);
}

#[test]
fn groups_find_the_hosts_of_their_size() {
    let hosts = hosts("a slots=2\nb slots=3\nc slots=1");
    let traffic =
        TrafficMatrix::new(6, [(0, 2, 9), (2, 4, 9), (4, 0, 9), (1, 5, 9), (3, 0, 1)]).unwrap();
    let programs = [MapProgram::of(2), MapProgram::of(4)];
    let request = MapRequest::new(&hosts, &programs, rules("slot"));
    let mapping = MapRequest { traffic: Some(&traffic), ..request }.map().unwrap();
    assert_eq!(by_host(&mapping), "a 1,5; b 0,2,4; c 3");
    assert!(mapping.ranks().iter().map(|rank| rank.program).eq([0, 0, 1, 1, 1, 1]));
}

#[test]
fn traffic_of_another_size_is_refused() {
    let (hosts, programs, traffic) =
        (hosts("a slots=9"), [MapProgram::of(5)], shuffled_torus(&[4]));
    let request = MapRequest::new(&hosts, &programs, rules("slot"));
    let error = MapRequest { traffic: Some(&traffic), ..request }.map().unwrap_err();
    assert_eq!(error.to_string(), "the traffic was measured on 4 ranks, but the job has 5");
    assert!(TrafficMatrix::new(2, [(0, 2, 1)]).is_err());
}

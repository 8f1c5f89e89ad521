//! Hosts in the order of their distance.

use lockstep_place::Topology;
use lockstep_place::map::{MapProgram, MapRequest};

use crate::{hosts, rules};

const TREE: &str = "\
SwitchName=a Nodes=a[1-2]
SwitchName=b Nodes=b[1-2]
SwitchName=c Nodes=c[1-2]
SwitchName=d Nodes=d[1-2]
SwitchName=ac Switches=a,c
SwitchName=bd Switches=b,d
SwitchName=top Switches=ac,bd";

/// Each rank's host, and then any warnings.
fn order(names: &str, sizes: &[u32]) -> Result<String, String> {
    let (hosts, topology) = (hosts(&names.replace(' ', "\n")), Topology::parse(TREE).unwrap());
    let programs: Vec<_> = sizes.iter().map(|&size| MapProgram::of(size)).collect();
    let request = MapRequest::new(&hosts, &programs, rules("slot"));
    let mapping =
        MapRequest { topology: Some(&topology), ..request }.map().map_err(|it| it.to_string())?;
    let names = mapping.ranks().iter().map(|rank| &mapping.host(rank).name);
    Ok(names.chain(mapping.warnings()).cloned().collect::<Vec<_>>().join(" "))
}

#[test]
fn each_host_is_the_nearest_to_the_one_before() {
    assert_eq!(order("a2 d1 b1 c2 d2 a1 c1", &[0]).unwrap(), "a2 a1 c2 c1 d1 d2 b1");
}

#[test]
fn a_later_program_starts_near_where_the_last_one_stopped() {
    assert_eq!(order("a1 b1 c1 d1 c2", &[2, 1]).unwrap(), "a1 c1 c2");
}

#[test]
fn a_domain_does_not_hide_a_host() {
    assert_eq!(order("a1.example.org b1 A2", &[0]).unwrap(), "a1.example.org A2 b1");
}

#[test]
fn an_unknown_host_comes_last_and_cannot_be_first() {
    let expected =
        "a1 b1 x these hosts are not in the topology, and count as far from all others: x";
    assert_eq!(order("a1 x b1", &[0]).unwrap(), expected);
    assert_eq!(order("x a1", &[0]).unwrap_err(), "the starting host, x, is not in the topology");
}

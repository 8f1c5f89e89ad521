use std::fs;

use lockstep_place::Topology;

use crate::{assert_refused, distance, leaves};

const SITE: &str = "\
# Five views of one site.
---
- topology: racks
  block:
    block_sizes: [2, 4]
    blocks:
      - block: b1
        nodes: &first n[1-2]
      - {block: b2, nodes: 'n[3-4]'}
- topology: fabric
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: s[1-2]
      - switch: s1
        nodes: *first
      - switch: s2
        nodes: [n3, n4]
- topology: any
  cluster_default: true
  flat: true
- topology: loops
  ring:
    rings:
      - ring: r0
        nodes: n[1-4]
- topology: cube
  torus3d:
    toruses:
      - name: pod
        dims: {x: 2, y: 2, z: 1}
        regions:
          - {anchor: {x: 0, y: 0, z: 0}, dims: {x: 2, y: 2, z: 1}, nodes: 'n[1-4]'}
";

#[test]
fn the_first_default_is_read_as_its_conf_would_be() {
    let conf =
        "SwitchName=top Switches=s[1-2]\nSwitchName=s1 Nodes=n[1-2]\nSwitchName=s2 Nodes=n[3-4]";
    assert_eq!(Topology::parse(SITE).unwrap(), Topology::parse(conf).unwrap());
}

#[test]
fn no_break_spaces_are_spaces() {
    assert_eq!(Topology::parse(&SITE.replace(' ', "\u{a0}")), Topology::parse(SITE));
}

#[test]
fn every_kind_can_be_chosen_by_name_and_yaml_overrides_conf() {
    let dir = tempfile::tempdir().unwrap();
    let conf = dir.path().join("topology.conf");
    fs::write(&conf, "SwitchName=old Nodes=n1").unwrap();
    assert_eq!(leaves(&Topology::load(dir.path()).unwrap()), "old:n1");
    fs::write(dir.path().join("topology.yaml"), SITE).unwrap();
    assert!(Topology::load(&conf).unwrap().warnings()[0].starts_with("Slurm ignores this file"));

    let load = |name| Topology::load_named(dir.path(), Some(name));
    assert_eq!(distance(&load("racks").unwrap(), "n1", "n4"), Some(4));
    assert_eq!(leaves(&load("loops").unwrap()), "r0:n[1-4]");
    assert_eq!(leaves(&load("cube").unwrap()), "pod:n[1-4]");
    assert_eq!(leaves(&load("any").unwrap().fitted_to(["n2", "n1"])), "all:n[1-2]");
    assert!(load("other").unwrap_err().to_string().contains("there are \"racks\", \"fabric\""));
}

#[test]
fn faults_are_named_with_their_line() {
    for (old, new, message) in [
        ("children: s[1-2]", "children: s[1-3]", "line 15: top lists s3, which is not defined"),
        ("children:", "kids:", "line 15: unknown key \"kids\""),
        ("nodes: [n3, n4]", "nodes:", "line 18: \"s2\" needs exactly one of nodes and children"),
        ("flat: true", "flat: false", "line 20: \"any\" needs exactly one of"),
        ("flat: true", "flat: true\n  flat: true", "line 23: flat is given twice"),
        ("default: true", "default: maybe", "line 11: expected true or false"),
        ("    switches:", "\tswitches:", "line 13: "),
        ("  cluster_default", "\tcluster_default", "line 11: the line is indented with a tab"),
    ] {
        assert_refused(&SITE.replace(old, new), message);
    }
}

#[test]
fn nesting_and_aliases_are_bounded() {
    assert_refused(&"- ".repeat(10_000), "line 1: nested more than 32 deep");
    let mut doubling = String::from("- &a0 [x, x]\n");
    for n in 1..60 {
        doubling += &format!("- &a{n} [*a{0}, *a{0}]\n", n - 1);
    }
    assert!(Topology::parse(&doubling).unwrap_err().cause.starts_with("aliases expand to more"));
}

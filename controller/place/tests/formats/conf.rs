use std::fs;

use lockstep_place::{Occupancy, Topology};

use crate::{assert_refused, distance, leaves};

#[test]
fn the_syntax_is_slurms() {
    let topology = Topology::parse(concat!(
        "# a comment\r\n",
        "switchname = top  SWITCHES = \"s[0-1], s\\#2\" LinkSpeed=2k # why\r\n",
        "SwitchName=s0\tNodes=x Nodes=n[1-2],\\\r\n",
        "n[10,1] \\ # continued\n",
        "  LinkSpeed=10\n",
        "\n",
        "SwitchName=s1 Nodes=N1\n",
        "SwitchName=s\\#2 Nodes=b\\\\\n",
        "SwitchName=alone Nodes=c",
    ))
    .unwrap();
    assert_eq!(leaves(&topology), "s0:n[1-2,10] s1:N1 s#2:b\\ alone:c");
    assert_eq!(topology.warnings(), [""; 0]);
}

#[test]
fn distance_is_to_the_lowest_common_switch() {
    let topology = Topology::parse(
        "SwitchName=a Nodes=a[1-2]\nSwitchName=b Nodes=b1\nSwitchName=c Nodes=c1\n\
         SwitchName=d Nodes=d1\nSwitchName=top Switches=spine1,c\n\
         SwitchName=spine1 Switches=a,b\nSwitchName=spine2 Switches=a,b",
    )
    .unwrap();
    let from_a1 = ["a1", "a2", "b1", "c1", "d1"].map(|other| distance(&topology, "a1", other));
    assert_eq!(from_a1, [Some(0), Some(2), Some(4), Some(6), None]);
    assert_eq!(Occupancy::idle(&topology).largest_fit(), 4);
}

#[test]
fn faults_are_named_with_their_line() {
    for (line, message) in [
        ("SwitchName=b Node=n2", "unknown key \"Node\""),
        ("Nodes=n2 SwitchName=b", "a line starts with SwitchName"),
        ("SwitchName=b Nodes=n2 Switches=a", "\"b\" has both"),
        ("SwitchName=b Nodes=n2 switchname=c Nodes=n3", "SwitchName appears twice"),
        ("SwitchName=b", "\"b\" has neither"),
        ("SwitchName=a Nodes=n2", "a is already defined, on line 1"),
        ("SwitchName=b Switches=a,A", "b lists A, which is not defined"),
        ("SwitchName=b Nodes=n2 LinkSpeed=100G", "LinkSpeed \"100G\""),
        ("SwitchName=b Nodes=n2, n3", "expected Key=value at \"n3\""),
        ("SwitchName=b Nodes= LinkSpeed=1", "\"Nodes\" has no value"),
        ("SwitchName=b Nodes=\"n2", "the value of \"Nodes\" has no closing quote"),
        ("SwitchName=b Nodes=n[2", "the brackets"),
        ("BlockName=b Nodes=n2", "one topology cannot mix"),
        ("SwitchName=b Switches=b", "the switches form a cycle: b -> b"),
        (
            "SwitchName=b Switches=a,c\nSwitchName=c Switches=b",
            "the switches form a cycle: b -> c -> b",
        ),
    ] {
        assert_refused(&format!("SwitchName=a Nodes=n1\n{line}"), &format!("line 2: {message}"));
    }
    assert_refused("# nothing\n", "no switch, block or ring is defined");
}

#[test]
fn a_tower_of_switches_is_refused_from_either_end() {
    let mut lines: Vec<String> =
        (1..5000).map(|n| format!("SwitchName=s{n} Switches=s{}", n - 1)).collect();
    lines.push("SwitchName=s0 Nodes=n".into());
    assert_refused(&lines.join("\n"), "the switches form a cycle, or more than 64 levels");
    lines.reverse();
    assert_refused(&lines.join("\n"), "the switches form a cycle, or more than 64 levels");
}

#[test]
fn a_node_on_two_leaves_belongs_to_the_last() {
    let topology = Topology::parse("SwitchName=a Nodes=n[1-3]\nSwitchName=b Nodes=n[3-4]").unwrap();
    assert_eq!(leaves(&topology), "a:n[1-2] b:n[3-4]");
    assert_eq!(topology.warnings(), ["on several leaves, and counted on the last only: n3"]);
}

#[test]
fn a_list_in_another_syntax_is_pointed_out() {
    for (list, name) in [("'n[1-2]'", "'n1'"), ("n{1..4}", "n{1..4}"), ("n1;n2", "n1;n2")] {
        let topology = Topology::parse(&format!("SwitchName=a Nodes={list}")).unwrap();
        assert!(topology.warnings()[0].starts_with(&format!("\"{name}\" is taken as one")));
    }
}

#[test]
fn in_scontrols_output_the_switches_decide() {
    let printed = Topology::parse(
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-4] Switches=s[0-1]\n\
         SwitchName=s0 Level=0 LinkSpeed=1 Nodes=n[1-2]\n\
         SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[3-4] Switches=(null)",
    );
    let written =
        "SwitchName=top Switches=s[0-1]\nSwitchName=s0 Nodes=n[1-2]\nSwitchName=s1 Nodes=n[3-4]";
    assert_eq!(printed.unwrap(), Topology::parse(written).unwrap());
}

#[test]
fn blocks_join_by_their_sizes() {
    let blocks: String = (0..6).map(|n| format!("BlockName=b{n} Nodes=b{n}n[1-2]\n")).collect();
    let distances = |sizes: &str| {
        let topology = Topology::parse(&format!("{blocks}{sizes}")).unwrap();
        assert_eq!((topology.summary().levels, topology.summary().roots), (1, 6));
        ["b0n2", "b1n1", "b3n1", "b5n1"].map(|other| distance(&topology, "b0n1", other).unwrap())
    };
    assert_eq!(distances("BlockSizes=2,8"), [2, 4, 4, 6]);
    assert_eq!(distances(""), [2, 4, 6, 8]);
    for bad in ["2,6", "0", "4,2", "2,2"] {
        assert_refused(&format!("{blocks}BlockSizes={bad}"), "line 7: block sizes must");
    }
    let small = Topology::parse("BlockName=b Nodes=n1\nBlockSizes=2").unwrap();
    assert_eq!(small.warnings(), ["block b has fewer than 2 nodes"]);
}

#[test]
fn rings_are_short_and_stand_alone() {
    let rings = Topology::parse("RingName=a Nodes=n[1-16]\nRingName=b Nodes=n17").unwrap();
    assert_eq!(distance(&rings, "n1", "n17"), None);
    assert_refused("RingName=a Nodes=n[1-17]", "line 1: ring a has more than 16 nodes");
}

#[test]
fn includes_are_relative_and_keep_their_own_lines() {
    let dir = tempfile::tempdir().unwrap();
    let (main, leaf) = (dir.path().join("topology.conf"), dir.path().join("sub/leaf"));
    fs::create_dir(dir.path().join("sub")).unwrap();
    fs::write(&main, "INCLUDE sub/racks\nSwitchName=top Switches=a").unwrap();
    fs::write(dir.path().join("sub/racks"), "include leaf").unwrap();
    let load = |text: &str| {
        fs::write(&leaf, text).unwrap();
        Topology::load(&main).map(|topology| leaves(&topology)).map_err(|error| error.to_string())
    };
    assert_eq!(load("SwitchName=a Nodes=n1").unwrap(), "a:n1");
    assert!(load("\nSwitchName=a").unwrap_err().starts_with(&format!("{}:2: ", leaf.display())));
    assert!(load("Include leaf").unwrap_err().contains("includes form a loop"));
    assert!(load("Include gone").unwrap_err().contains("leaf:1: cannot include \"gone\""));
}

#[test]
fn a_cluster_may_differ_from_its_file() {
    let listed = Topology::parse("SwitchName=a Nodes=n[1-4]").unwrap();
    let fitted = listed.fitted_to(["n2", "n1", "x1"]);
    assert_eq!(leaves(&fitted), "a:n[1-2] (unlisted):x1");
    assert_eq!(distance(&fitted, "n1", "x1"), None);
    assert!(fitted.warnings()[0].ends_with("ignored: n[3-4]"));
    assert!(fitted.warnings()[1].ends_with("separate leaf: x1"));
}

#[test]
fn toruses_are_read_as_scontrol_prints_them() {
    let printed = "TorusName=t1 Dims=2x2x1 Nodes=n[1-4]
                     TorusName=t1 PlacementDims=2x1x1(2) Anchors=2
                   TorusName=t2 Dims=2x1x1 Nodes=n[5-6]";
    assert_eq!(leaves(&Topology::parse(printed).unwrap()), "t1:n[1-4] t2:n[5-6]");
}

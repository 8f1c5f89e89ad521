//! The formats that placement reads.

mod conf;
mod hostlist;
mod text;
mod workload;
mod yaml;

use lockstep_place::Topology;
use lockstep_place::hostlist::compress;

/// Each leaf as `name:nodes`.
fn leaves(topology: &Topology) -> String {
    let leaves = topology.switches().filter(|(_, switch)| switch.level == 0).map(|(_, leaf)| {
        format!("{}:{}", leaf.name, compress(leaf.nodes.iter().map(|&node| topology.name(node))))
    });
    leaves.collect::<Vec<_>>().join(" ")
}

fn distance(topology: &Topology, a: &str, b: &str) -> Option<u32> {
    topology.distance(topology.node(a).unwrap(), topology.node(b).unwrap())
}

#[track_caller]
fn assert_refused(text: &str, message: &str) {
    let error = Topology::parse(text).unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}

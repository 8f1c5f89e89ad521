//! Allocation, cost and replay.

mod examples;
mod properties;
mod replay;

use lockstep_place::{NodeUse, Occupancy, Topology};

/// Leaves `s0`, `s1`, ... of these sizes, with a switch over every `group` of them, and one on top
/// if that makes several.
fn tree(sizes: &[u32], group: usize) -> Topology {
    let (mut text, mut next) = (String::new(), 0);
    for (leaf, size) in sizes.iter().enumerate() {
        text += &format!("SwitchName=s{leaf} Nodes=n[{next}-{}]\n", next + size - 1);
        next += size;
    }
    let groups = sizes.len().div_ceil(group);
    for index in 0..groups {
        let (first, last) = (index * group, sizes.len().min((index + 1) * group) - 1);
        text += &format!("SwitchName=g{index} Switches=s[{first}-{last}]\n");
    }
    if groups > 1 {
        text += &format!("SwitchName=top Switches=g[0-{}]\n", groups - 1);
    }
    Topology::parse(&text).unwrap()
}

/// A cluster in which leaf `i` has `loads[i].0` busy nodes, of which `loads[i].1` communicate.
fn occupied<'t>(topology: &'t Topology, loads: &[(usize, usize)]) -> Occupancy<'t> {
    let mut cluster = Occupancy::idle(topology);
    for ((_, leaf), &(busy, comm)) in topology.switches().zip(loads) {
        cluster.set(leaf.nodes.iter().copied().take(busy), NodeUse::Busy);
        cluster.set(leaf.nodes.iter().copied().take(comm), NodeUse::Communicating);
    }
    cluster
}

//! Describes a whole topology as text, JSON or a picture.

use lockstep_place::hostlist::compress;
use lockstep_place::topology::{TopologyKind, TopologySummary};
use lockstep_place::{Occupancy, SwitchId, Topology};
use lockstep_text::figures::plural;
use lockstep_text::terminal::BOLD;
use serde::Serialize;

use super::format::SCHEMA;
use super::outline::{self, Outline};
use super::picture::{self, Paint};

#[derive(Serialize)]
struct TopologyJson<'a> {
    schema: u32,
    #[serde(flatten)]
    summary: TopologySummary,
    warnings: &'a [String],
    network: Vec<SwitchJson<'a>>,
}

#[derive(Serialize)]
struct SwitchJson<'a> {
    name: &'a str,
    level: u32,
    implied: bool,
    children: Vec<&'a str>,
    nodes: String,
}

pub fn json(topology: &Topology) -> impl Serialize {
    let (summary, warnings) = (topology.summary(), topology.warnings());
    TopologyJson { schema: SCHEMA, summary, warnings, network: network(topology) }
}

pub fn text(topology: &Topology, title: &str) -> String {
    let tree = outline::text(topology, &Outline::roots(topology));
    format!("{BOLD}{title}{BOLD:#}: {}\n\n{tree}", subtitle(topology))
}

pub fn svg(topology: &Topology, title: &str) -> String {
    let paint = |_| Paint { meaning: "node", colour: "#3e6fa8" };
    picture::draw(topology, (title, &subtitle(topology)), &[], &paint)
}

fn subtitle(topology: &Topology) -> String {
    let summary = topology.summary();
    match Occupancy::idle(topology).largest_fit() as usize {
        largest if largest < summary.nodes => {
            format!("{}; no job can span more than {largest}", describe(&summary))
        }
        _ => describe(&summary),
    }
}

fn describe(summary: &TopologySummary) -> String {
    let TopologySummary { leaf_switches: leaves, min_leaf, max_leaf, .. } = *summary;
    let (one, many) = match summary.kind {
        TopologyKind::Flat => return "flat, so every node is as near as any other".to_owned(),
        TopologyKind::Tree => ("leaf switch", "leaf switches"),
        TopologyKind::Block => ("block", "blocks"),
        TopologyKind::Ring => ("ring", "rings"),
        TopologyKind::Torus3d => ("torus", "toruses"),
    };
    let mut text = format!("{} on {leaves} ", plural(summary.nodes, "node"));
    text += &match leaves {
        1 => one.to_owned(),
        _ if min_leaf == max_leaf => format!("{many} of {min_leaf}"),
        _ => format!("{many} of {min_leaf} to {max_leaf}"),
    };
    if summary.levels > 1 {
        text += &format!(", {} switches in {} levels", summary.switches, summary.levels);
    }
    text
}

fn network(topology: &Topology) -> Vec<SwitchJson<'_>> {
    let name = |&id: &SwitchId| topology.switch(id).name.as_str();
    let switches = topology.switches().map(|(_, switch)| SwitchJson {
        name: &switch.name,
        level: switch.level,
        implied: switch.implied,
        children: switch.children.iter().map(name).collect(),
        nodes: compress(switch.nodes.iter().map(|&node| topology.name(node))),
    });
    switches.collect()
}

//! `lockstep topology`: checks a topology, and draws it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use lockstep_place::hostlist::{self, compress};
use lockstep_place::topology::{Kind, Summary};
use lockstep_place::{Occupancy, SwitchId, Topology};
use lockstep_report::summary::figures::{fit, plural};
use serde::Serialize;

use super::outline::{self, Outline};
use super::picture::{self, Paint};
use super::{BOLD, SCHEMA};
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  lockstep topology /etc/slurm/topology.conf --svg network.svg
  lockstep topology /etc/slurm --nodes \"$(sinfo -ho %N)\"
  scontrol show topology | lockstep topology /dev/stdin";

#[derive(clap::Args)]
pub struct Args {
    /// topology.conf, topology.yaml, their directory, or the output of scontrol show topology
    file: PathBuf,
    /// Which of a YAML file's topologies [default: the cluster's default]
    #[arg(long, value_name = "NAME")]
    topology_name: Option<String>,
    /// The cluster's nodes, to check the file against
    #[arg(long, value_name = "HOSTLIST")]
    nodes: Option<String>,
    /// Draw it in this file too
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    schema: u32,
    #[serde(flatten)]
    summary: &'a Summary,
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

pub fn run(args: &Args) -> Result<ExitCode> {
    args.svg.iter().try_for_each(|svg| super::check_output(svg, &[&args.file]))?;
    let mut topology = Topology::load_named(&args.file, args.topology_name.as_deref())?;
    if let Some(nodes) = &args.nodes {
        topology = topology.fitted_to(hostlist::expand(nodes).context("--nodes")?);
    }
    super::warn(&args.file, &topology);

    let summary = topology.summary();
    let title = fit(&args.file.file_name().unwrap_or(args.file.as_os_str()).to_string_lossy(), 80);
    let mut description = describe(&summary);
    let largest = Occupancy::idle(&topology).largest_fit() as usize;
    if largest < summary.nodes {
        description += &format!("; no job can span more than {largest}");
    }
    if let Some(svg) = &args.svg {
        let paint = |_| Paint { meaning: "node", colour: "#3e6fa8" };
        super::write_output(svg, &picture::draw(&topology, (&title, &description), &[], &paint))?;
    }
    if args.json {
        let (warnings, network) = (topology.warnings(), network(&topology));
        super::print_json(&Json { schema: SCHEMA, summary: &summary, warnings, network })?;
    } else {
        let tree = outline::text(&topology, &Outline::roots(&topology));
        terminal::print(&format!("{BOLD}{title}{BOLD:#}: {description}\n\n{tree}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(summary: &Summary) -> String {
    let Summary { leaf_switches: leaves, min_leaf, max_leaf, .. } = *summary;
    let (one, many) = match summary.kind {
        Kind::Flat => return "flat, so every node is as near as any other".to_owned(),
        Kind::Tree => ("leaf switch", "leaf switches"),
        Kind::Block => ("block", "blocks"),
        Kind::Ring => ("ring", "rings"),
        Kind::Torus3d => ("torus", "toruses"),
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

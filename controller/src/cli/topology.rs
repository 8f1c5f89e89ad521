//! `lockstep topology`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use lockstep_place::{Topology, hostlist};
use lockstep_text::terminal::fit;

use super::json::JsonFlag;
use super::network::warn;
use crate::output_file::{check_output, write_output};
use crate::placement::overview;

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
    #[command(flatten)]
    json: JsonFlag,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(svg) = &args.svg {
        check_output(svg, &[&args.file])?;
    }
    let mut topology = Topology::load_named(&args.file, args.topology_name.as_deref())?;
    if let Some(nodes) = &args.nodes {
        topology = topology.fitted_to(hostlist::expand(nodes).context("--nodes")?);
    }
    warn(&args.file, &topology);

    let title = fit(&args.file.file_name().unwrap_or(args.file.as_os_str()).to_string_lossy(), 80);
    if let Some(svg) = &args.svg {
        write_output(svg, &overview::svg(&topology, &title))?;
    }
    args.json.print_indented(&overview::json(&topology), || overview::text(&topology, &title))?;
    Ok(ExitCode::SUCCESS)
}

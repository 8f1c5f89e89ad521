//! `lockstep place`.

mod slurm;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_place::hostlist::{self, compress};
use lockstep_place::{
    Algorithm, CommClass, CommPattern, CommProfile, NodeId, NodeRequest, NodeUse, Occupancy,
    Strategy, Topology,
};
use lockstep_text::figures::plural;
use lockstep_text::{terminal, units};

use super::json::JsonFlag;
use super::network::{NetworkArgs, algorithms, one_of, patterns};
use crate::client::Client;
use crate::output_file::{check_output, write_output};
use crate::placement::explanation::{self, PlacementExplanation, PlacementQuery};

pub const EXAMPLES: &str = "\
Examples:
  lockstep place --slurm -N 16 ./solver    # prints options for sbatch
  lockstep place --topology topology.conf -N 64 --comment 1:2
  lockstep place --topology topology.conf -N 64 --busy 'cn[01-40]' --comm 'cn[41-80]' --svg job.svg

It exits 1 if too few nodes are free.";

#[derive(clap::Args)]
#[command(mut_arg("topology", |flag| flag.required(false).required_unless_present("slurm")))]
pub struct Args {
    /// Read the topology and the idle nodes from Slurm, and print options for sbatch
    #[arg(long)]
    slurm: bool,
    /// With --slurm, the job's partition [default: SBATCH_PARTITION, else Slurm's default]
    #[arg(short, long, requires = "slurm")]
    partition: Option<String>,
    /// With --slurm, the job's time limit: nodes with a reservation that begins within it are not
    /// free [default: the partition's longest]
    #[arg(long, requires = "slurm", value_parser = units::time_limit)]
    time: Option<Duration>,
    /// With --slurm, take the class and pattern from your last job with this program. Its arguments
    /// are not used
    #[arg(requires = "slurm")]
    program: Vec<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
    /// How many nodes the job needs
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// 0 for a compute job or 1 for a comm job, then perhaps :1 to :5 for its pattern [default: 1]
    #[arg(long)]
    comment: Option<CommProfile>,
    /// The pattern by name, in place of the comment's
    #[arg(long, ignore_case = true, value_parser = patterns())]
    pattern: Option<CommPattern>,
    /// How to choose
    #[arg(long, default_value = "search", ignore_case = true, value_parser = algorithms())]
    algorithm: Algorithm,
    /// The strategy of search, which a controller would learn from its jobs
    #[arg(long, default_value = "packed", value_parser = one_of(Strategy::ALL, Strategy::name))]
    strategy: Strategy,
    /// Nodes that run compute jobs, or are down
    #[arg(long, value_name = "HOSTLIST")]
    busy: Vec<String>,
    /// Nodes that run comm jobs
    #[arg(long, value_name = "HOSTLIST")]
    comm: Vec<String>,
    /// Draw the job on the network, in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    client: Client,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.slurm {
        return slurm::run(args);
    }
    args.check_svg()?;
    let topology = args.network.load()?;
    let mut cluster = Occupancy::idle(&topology);
    let most = cluster.largest_fit();
    ensure!(
        args.nodes <= most,
        "no job of over {} can ever run here",
        plural(most as usize, "node")
    );
    args.mark_named_nodes(&mut cluster)?;
    let query = args.query(None);
    let Some(given) = query.allocate(&cluster) else {
        let free = cluster.largest_fit();
        terminal::say(format_args!(
            "the job must wait: at most {free} nodes are free under one switch"
        ));
        return Ok(ExitCode::FAILURE);
    };
    let explanation = PlacementExplanation::new(query, &cluster, &given);
    if let Some(svg) = &args.svg {
        write_output(svg, &explanation::draw(&cluster, &given, &explanation))?;
    }
    args.json.print_indented(&explanation, || explanation.text())?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn check_svg(&self) -> Result<()> {
        self.svg.iter().try_for_each(|svg| check_output(svg, &[self.network.path()]))
    }

    fn mark_named_nodes(&self, cluster: &mut Occupancy) -> Result<()> {
        let topology = cluster.topology();
        cluster.set(find(topology, &self.busy).context("--busy")?, NodeUse::Busy);
        cluster.set(find(topology, &self.comm).context("--comm")?, NodeUse::Communicating);
        Ok(())
    }

    /// The flags take precedence over the `learned` profile.
    fn query(&self, learned: Option<CommProfile>) -> PlacementQuery {
        let usual = CommProfile { class: CommClass::Comm, pattern: CommPattern::Rhvd };
        let profile = self.comment.or(learned).unwrap_or(usual);
        let profile = CommProfile { pattern: self.pattern.unwrap_or(profile.pattern), ..profile };
        let Self { nodes, algorithm, strategy, slurm, .. } = *self;
        PlacementQuery {
            request: NodeRequest { nodes, profile },
            algorithm,
            strategy,
            is_in_name_order: slurm,
        }
    }
}

/// The nodes that some host lists name.
fn find(topology: &Topology, lists: &[String]) -> Result<Vec<NodeId>> {
    let names = hostlist::expand(&lists.join(","))?;
    let unknown = compress(names.iter().filter(|name| topology.node(name).is_none()));
    if !unknown.is_empty() {
        bail!("the topology has no {unknown}");
    }
    Ok(names.iter().filter_map(|name| topology.node(name)).collect())
}

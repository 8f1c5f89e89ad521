//! `lockstep place --slurm`: chooses among the nodes that are idle now, and prints options for `sbatch`.
//!
//! Standard output has only the options, so that they can be put on `sbatch`'s command line.

use std::io;
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use lockstep_launcher::sinfo::{self, PartitionState};
use lockstep_model::{Reply, Request};
use lockstep_place::topology::TopologyKind;
use lockstep_place::{CommProfile, NodeUse, Occupancy, Topology, hostlist};
use lockstep_text::figures::plural;
use lockstep_text::terminal::say;
use serde::Serialize;

use super::Args;
use crate::cli::network;
use crate::client::Unanswered;
use crate::output_file::write_output;
use crate::placement::explanation::{self, PlacementExplanation};

#[derive(Serialize)]
struct SbatchAdvice<'a> {
    sbatch: &'a [String],
    /// Absent if too few nodes are idle.
    #[serde(flatten)]
    explanation: Option<&'a PlacementExplanation<'a>>,
}

/// `sbatch` runs whatever becomes of this command, so the job's size is printed even after an error.
/// The partition is printed only if it was given, since it would override the script's.
pub fn run(args: &Args) -> Result<ExitCode> {
    let partition = args.partition.iter().map(|name| format!("--partition={name}"));
    let asked = Vec::from_iter(partition.chain([format!("--nodes={}", args.nodes)]));
    let print = |chosen: Option<String>, explanation: Option<&PlacementExplanation>| {
        let sbatch = &Vec::from_iter(asked.iter().cloned().chain(chosen));
        args.json.print_indented(&SbatchAdvice { sbatch, explanation }, || sbatch.join(" ") + "\n")
    };
    choose(args, print).inspect_err(|_| {
        if !args.json.is_set {
            drop(print(None, None));
        }
    })
}

fn choose(
    args: &Args,
    print: impl Fn(Option<String>, Option<&PlacementExplanation>) -> io::Result<()>,
) -> Result<ExitCode> {
    args.check_svg()?;
    let inherited = std::env::var("SBATCH_PARTITION").ok().filter(|it| !it.is_empty());
    let state = PartitionState::read(args.partition.as_deref().or(inherited.as_deref()))?;
    let size = plural(state.nodes.len(), "node");
    ensure!(args.nodes as usize <= state.nodes.len(), "partition {} has only {size}", state.name);
    let topology = topology(args, &state)?;
    let mut cluster = occupancy(&topology, &state)?;
    leave_out_reservations(args, &state, &mut cluster)?;
    args.mark_named_nodes(&mut cluster)?;

    let query = args.query(args.comment.or_else(|| learned_profile(args)));
    let Some(given) = query.allocate(&cluster) else {
        let free = plural(cluster.largest_fit() as usize, "connected node");
        let why = if state.is_up { format!("has {free} wholly idle") } else { "is not up".into() };
        say(format_args!(
            "partition {} {why}. The options name no nodes, so the job takes the first that have room",
            state.name
        ));
        print(None, None)?;
        return Ok(ExitCode::FAILURE);
    };
    let explanation = PlacementExplanation::new(query, &cluster, &given);
    if let Some(svg) = &args.svg {
        write_output(svg, &explanation::draw(&cluster, &given, &explanation))?;
    }
    say(format_args!(
        "in partition {}, {}; Slurm's own rule gives {:.2}",
        state.name,
        explanation.headline(),
        explanation.default_cost()
    ));
    if args.busy.is_empty() && (args.nodes == 1 || topology.kind() == TopologyKind::Flat) {
        say("any nodes are as good, so the options name none");
        print(None, Some(&explanation))?;
        return Ok(ExitCode::SUCCESS);
    }
    let rivals = match state.queued {
        0 => "another job".into(),
        queued => format!("another job, such as the {queued} queued in {},", state.name),
    };
    say(format_args!(
        "the job will wait for exactly these nodes if {rivals} takes one first. \
         `scontrol update job=ID ReqNodeList=` lets it take any"
    ));
    // Names with no brackets are safe from a shell's globbing.
    let names = Vec::from_iter(given.nodes.iter().map(|&node| topology.name(node)));
    print(Some(format!("--nodelist={}", names.join(","))), Some(&explanation))?;
    Ok(ExitCode::SUCCESS)
}

fn topology(args: &Args, state: &PartitionState) -> Result<Topology> {
    let found = match args.network.topology {
        Some(_) => Some(args.network.load()?),
        None => network::of_slurm()?,
    };
    let Some(found) = found else {
        say("Slurm has no topology, so all nodes count as equally near; --topology gives one");
        return Ok(Topology::flat(&state.all_nodes));
    };
    let unlisted = hostlist::compress(state.nodes.iter().filter(|it| found.node(it).is_none()));
    if !unlisted.is_empty() {
        say(format_args!("the topology lacks {unlisted}, which count as a network of their own"));
    }
    Ok(found.fitted_to(&state.all_nodes))
}

/// Slurm starts no job on a node that is reserved before the job's time would be up.
fn leave_out_reservations(
    args: &Args,
    state: &PartitionState,
    cluster: &mut Occupancy,
) -> Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let limit = args.time.map(|it| it.as_secs()).or(state.time_limit);
    let lists = sinfo::reserved_before(limit.map_or(u64::MAX, |limit| now + limit))?;
    let mut names = hostlist::expand(&lists.join(","))?;
    names.retain(|name| state.idle.contains(name));
    if !names.is_empty() {
        say(format_args!(
            "a reservation could delay the job on {}, so they are left out; --time gives its limit",
            hostlist::compress(&names)
        ));
    }
    let topology = cluster.topology();
    cluster.set(names.iter().filter_map(|name| topology.node(name)), NodeUse::Busy);
    Ok(())
}

/// Slurm does not know which jobs load the network, so all those on several nodes are taken to.
fn occupancy<'t>(topology: &'t Topology, state: &PartitionState) -> Result<Occupancy<'t>> {
    let mut cluster = Occupancy::idle(topology);
    cluster
        .set(topology.nodes().filter(|&it| !state.idle.contains(topology.name(it))), NodeUse::Busy);
    for list in &state.spread_jobs {
        let names = hostlist::expand(list)?;
        cluster.set(names.iter().filter_map(|name| topology.node(name)), NodeUse::Communicating);
    }
    Ok(cluster)
}

/// What the collector has seen of the program. Without that the job is still placed.
fn learned_profile(args: &Args) -> Option<CommProfile> {
    let program = args.program.first()?.file_name()?.to_string_lossy();
    match args.client.request(Request::Profile(program.to_string())) {
        Ok(Reply::Profile(Some((job, comment)))) => {
            say(format_args!("the class and pattern are those of job {job}"));
            return comment.parse().ok();
        }
        Ok(_) => say(format_args!("the collector knows no pattern of your {program}")),
        Err(error) if matches!(error.downcast_ref(), Some(Unanswered::NoDaemon(_))) => {
            say(format_args!("no collector is in reach, so the pattern of {program} is not known"));
        }
        Err(error) => say(format_args!("the pattern of {program} is not known: {error:#}")),
    }
    None
}

//! `lockstep srun`: executes `srun`, with the ranks mapped by the traffic of an earlier job.
//!
//! The job has waited for its allocation, so if it cannot be mapped it runs as it is.

mod step;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_launcher::{SrunLine, squeue};
use lockstep_model::{Dialect, MapBy, MapPolicy, MapRules, TrafficSource};
use lockstep_place::map::{MapProgram, MapRequest, TrafficSaving};
use lockstep_text::figures::percent;
use lockstep_text::terminal::say;
use nix::sys::memfd::{MFdFlags, memfd_create};

use self::step::Step;
use super::network;
use crate::client::Client;
use crate::launch::traffic::MeasuredTraffic;

pub const EXAMPLES: &str = "\
Examples, in a batch script or under salloc:
  lockstep srun --traffic 4711 ./solver
  lockstep srun --traffic first.json -n 256 --mpi=pmix ./solver input

If the ranks cannot be mapped, it says why, and runs srun as it is.";

#[derive(clap::Args)]
pub struct Args {
    /// An earlier job with as many ranks: its id, or its report. It must come before srun's options
    #[arg(long, value_name = "JOB|FILE")]
    // Not a path, which may not be empty: an unset variable must not end the job.
    traffic: OsString,
    #[command(flatten)]
    client: Client,
    /// The options of srun, and the program with its arguments
    #[arg(
        value_name = "ARGUMENT",
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true
    )]
    arguments: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut srun = Command::new("srun");
    // The file has no name, so nothing is left to remove. `srun` inherits its descriptor.
    let hosts =
        host_file(args).inspect_err(|why| say(format_args!("the ranks are not mapped: {why:#}")));
    if let Ok((file, ranks)) = &hosts {
        srun.arg("--distribution=arbitrary").arg(format!("--ntasks={ranks}"));
        srun.arg(format!("--nodelist=/proc/self/fd/{}", file.as_raw_fd()));
    }
    Err(srun.args(&args.arguments).exec()).context("cannot run srun")
}

/// A file with the node of each rank, and how many ranks there are.
fn host_file(args: &Args) -> Result<(File, u32)> {
    let words = Vec::from_iter(args.arguments.iter().map(|it| it.display().to_string()));
    let line = SrunLine::parse(&words).map_err(|word| anyhow!("`{word}` lays them out already"))?;
    let variable = |name: &str| std::env::var(name).ok().filter(|it| !it.is_empty());
    let Step { hosts, ranks } = Step::of(&line, variable)?;
    if ranks as usize > hosts.len() {
        ensure_shared_memory(line.mpi.or_else(|| variable("SLURM_MPI_TYPE")))?;
    }

    let report = Path::new(&args.traffic);
    ensure!(!args.traffic.is_empty(), "--traffic is empty");
    let source = TrafficSource { report: report.into(), job: None };
    let measured = MeasuredTraffic::find(&args.client, &source)?;
    let topology = network::of_slurm().unwrap_or_else(|error| {
        say(format_args!("all nodes count as equally near: {error:#}"));
        None
    });
    let map_by = MapBy { policy: MapPolicy::Balance, ..MapBy::default() };
    let programs = [MapProgram::of(ranks)];
    let request = MapRequest {
        topology: topology.as_ref(),
        traffic: Some(&measured.traffic),
        ..MapRequest::new(&hosts, &programs, MapRules { map_by, bind_to: None })
    };
    let mapping = request.map()?;
    measured.warnings.iter().chain(mapping.warnings()).for_each(say);
    let TrafficSaving { before, after } = mapping.saving().context("there is no traffic")?;
    ensure!(after < before, "in blocks, they are as close as they can be put");
    let share = |after: u128, before: u128| percent(after as f64 / before.max(1) as f64);
    say(format_args!(
        "mapped by {}: traffic between nodes falls to about {} of what it is with ranks in blocks, \
         and bytes times links to {}",
        report.display(),
        share(after.between_hosts, before.between_hosts),
        share(after.byte_hops, before.byte_hops)
    ));
    let mut file = File::from(memfd_create("hosts", MFdFlags::empty())?);
    file.write_all(mapping.rank_file(Dialect::Srun)?.text.as_bytes())?;
    Ok((file, ranks))
}

/// Under the arbitrary distribution, Slurm's PMI-2 tells MPI that each rank has a node to itself.
fn ensure_shared_memory(mpi: Option<String>) -> Result<()> {
    let mpi = mpi.map_or_else(|| squeue::setting("MpiDefault"), |it| Ok(Some(it)))?;
    ensure!(
        !mpi.is_some_and(|it| it.ends_with("pmi2")),
        "with --mpi=pmi2 they would lose their shared memory; use --mpi=pmix, or mpirun with a \
         rank file from `lockstep map`"
    );
    Ok(())
}

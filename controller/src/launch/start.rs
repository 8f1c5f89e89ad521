//! The first process of a submitted job, which executes the `mpirun` of the job's own MPI.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use lockstep_agent::keeper::SCRATCH_VARIABLE;
use lockstep_launcher::{
    AppContext, CoreTable, Exports, LaunchSpec, LinkedMpi, Mpirun, RankPlacement, find_program,
};
use lockstep_model::{Allocation, JobMapping, RankLaunch};
use lockstep_place::map::MapProgram;
use lockstep_text::terminal::say;

use super::{job, mapping, pin, programs};

/// Starts ranks of `command` as the [`RankLaunch`] in `file` says. It returns only if that fails.
pub fn start(file: &Path, command: &[OsString]) -> Result<ExitCode> {
    let launch: RankLaunch = job::read_json(file)?;
    let allocation = job::allocation()?;
    if find_program(&command[0], ".".as_ref()).is_none() {
        say(format_args!("cannot run {:?}: there is no such program", command[0]));
        return Ok(pin::NOT_FOUND.into());
    }
    let mpirun = match &launch.mpirun {
        Some(name) => Mpirun::named(name)?,
        None => Mpirun::for_library(LinkedMpi::of_command(command).as_ref())?,
    };
    let Err(error) = match &launch.mapping {
        Some(mapping) => start_mapped(&mpirun, mapping, &allocation, command),
        None => start_in_order(&mpirun, &allocation, command),
    };
    Err(error)
}

/// Fills each node's cores with consecutive ranks.
fn start_in_order(
    mpirun: &Mpirun,
    allocation: &Allocation,
    command: &[OsString],
) -> Result<Infallible> {
    let ranks = allocation.shares.iter().map(|share| share.ranks).sum();
    let command = [&pin::wrapper(None)?, command].concat();
    let spec = LaunchSpec {
        programs: vec![AppContext { ranks, command }],
        placement: RankPlacement::JobNodes { nodes: allocation.shares.len() },
        exports: Exports::Nothing,
        is_oversubscribed: false,
    };
    execute(mpirun, &spec)
}

/// Gives `mpirun` each rank's host in a rank file, and the wrapper each rank's cores.
fn start_mapped(
    mpirun: &Mpirun,
    request: &JobMapping,
    allocation: &Allocation,
    command: &[OsString],
) -> Result<Infallible> {
    let mut segments = programs::split(command)?;
    segments[0].ranks = Some(request.first_program_ranks);
    let sizes: Vec<_> = segments.iter().map(|it| MapProgram::of(it.ranks.unwrap_or(0))).collect();
    let hosts = mapping::hosts(allocation, request.slots);
    let mapping = mapping::map(request, &hosts, &sizes)?;

    let table = CoreTable(mapping.ranks().iter().map_while(|rank| rank.cores.clone()).collect());
    let wrapper = pin::wrapper(Some(&table))?;
    let programs = segments.iter().map(|segment| AppContext {
        ranks: segment.ranks.unwrap_or(0),
        command: [&wrapper, segment.command].concat(),
    });
    let file = &mapping.unbound().rank_file(mpirun.rank_file_dialect())?;
    let scratch =
        std::env::var_os(SCRATCH_VARIABLE).context("the job has no temporary directory")?;
    let spec = LaunchSpec {
        programs: programs.collect(),
        placement: RankPlacement::RankFile { file, path: &Path::new(&scratch).join("ranks") },
        exports: Exports::Nothing,
        // An oversubscribed job asks the controller for whole nodes, and for no ranks.
        is_oversubscribed: !allocation.has_ranks,
    };
    execute(mpirun, &spec)
}

fn execute(mpirun: &Mpirun, spec: &LaunchSpec) -> Result<Infallible> {
    let mut command = mpirun.command(spec)?;
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

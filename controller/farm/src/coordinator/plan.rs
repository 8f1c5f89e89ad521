//! Reads and checks the input, and works out the nodes and the workers' setup, before anything
//! runs.

use anyhow::{Context, Result, ensure};
use lockstep_launcher::Mpirun;
use lockstep_observe::shim;
use lockstep_sys::host_name;
use lockstep_text::{self as text, CONFIGURATION_LIMIT};

use super::rendezvous::LaunchedCopy;
use crate::input::commands::TaskList;
use crate::input::commands_file::CommandsFile;
use crate::input::nodefile::{self, FarmNode};
use crate::input::program::TaskProgram;
use crate::options::{FarmOptions, Warn};
use crate::output::directory::Outdir;
use crate::protocol::{VERSION, WorkerSetup};

pub struct FarmPlan {
    pub source: CommandsFile,
    pub commands: TaskList,
    pub setup: WorkerSetup,
    pub nodes: Vec<FarmNode>,
}

/// Checks the program, and finds its `mpirun` if the mode needs one.
pub fn examine(options: &FarmOptions) -> Result<(TaskProgram, Option<Mpirun>)> {
    let program = TaskProgram::examine(&options.program, options.mode)?;
    if !program.mode.uses_mpi() {
        return Ok((program, None));
    }
    let mut words = options.mpirun.as_deref().unwrap_or_default().split_whitespace();
    let mut mpirun = match words.next() {
        Some(name) => Mpirun::named(name.as_ref())?,
        None => Mpirun::for_library(program.mpi.as_ref())?,
    };
    mpirun.flags = words.map(Into::into).collect();
    Ok((program, Some(mpirun)))
}

impl FarmPlan {
    /// `None` if a launcher started several copies of the farm and this is not the first. The first
    /// copy runs the farm, and the others exit.
    pub fn make(options: &FarmOptions, warn: Warn) -> Result<Option<Self>> {
        let Some(nodes) = nodes(options)? else { return Ok(None) };
        let (program, launcher) = examine(options)?;
        let (source, commands) = CommandsFile::open(&options.commands, program.mode, warn)?;
        let mut is_measured = options.measures && program.mode.uses_mpi();
        if is_measured && let Err(error) = shim::locate() {
            warn(&format!("tasks will have no MPI efficiency: {error}"));
            is_measured = false;
        }
        let mpi_libraries = match program.mpi.and_then(|mpi| mpi.path) {
            Some(linked) => vec![linked],
            None => launcher.iter().flat_map(Mpirun::library_names).map(Into::into).collect(),
        };
        let setup = WorkerSetup {
            version: VERSION.into(),
            mode: program.mode,
            program: program.text,
            launcher,
            mpi_libraries,
            rsh: options.rsh.clone(),
            is_measured,
            outdir: Outdir::create(&options.outdir)?,
            directory: std::env::current_dir().context("cannot find the working directory")?,
            environment: std::env::vars_os().collect(),
            timeout: options.timeout,
            grace: options.grace,
            pins: options.pins,
            slots: None,
            cpus: None,
        };
        Ok(Some(Self { source, commands, setup, nodes }))
    }
}

/// The farm's nodes. If a launcher started several copies, `None` in all but the first.
fn nodes(options: &FarmOptions) -> Result<Option<Vec<FarmNode>>> {
    if let Some(path) = &options.nodefile {
        let nodes = nodefile::parse(&text::read(path, CONFIGURATION_LIMIT)?);
        let nodes = nodes.map_err(|error| error.in_file(path))?;
        ensure!(!nodes.is_empty(), "{} names no node", path.display());
        // `lockstep submit -n` starts a copy on each slot of the node file. Only the first is
        // needed.
        let slots: u64 = nodes.iter().filter_map(|node| node.slots).map(u64::from).sum();
        let is_spare = LaunchedCopy::detect(None).is_some_and(|copy| {
            copy.rank > 0 && (options.may_be_launched || u64::from(copy.size) == slots)
        });
        return Ok((!is_spare).then_some(nodes));
    }
    let Some(copy) = LaunchedCopy::detect(options.cores).filter(|_| options.may_be_launched) else {
        let here = FarmNode { name: host_name(), slots: options.cores, cpus: None, is_here: true };
        return Ok(Some(vec![here]));
    };
    let outdir = Outdir::create(&options.outdir)?;
    match copy.rank {
        0 => copy.collect(&outdir, options.cores).map(Some),
        _ => copy.announce(&outdir).map(|()| None),
    }
}

//! Everything that is read and checked before a farm starts.

use anyhow::{Context, Result, ensure};
use lockstep_text::{self as text, CONFIGURATION_LIMIT};

use super::rendezvous::Copy;
use crate::input::commands::Commands;
use crate::input::commands_file::Source;
use crate::input::nodefile::{self, Site};
use crate::input::program::Program;
use crate::launcher::Launcher;
use crate::options::{Options, Warn};
use crate::output::directory::Outdir;
use crate::process::host::host_name;
use crate::protocol::{Setup, VERSION};
use crate::rank::locate_shim;

pub struct Plan {
    pub source: Source,
    pub commands: Commands,
    pub setup: Setup,
    pub sites: Vec<Site>,
}

/// The program, and its launcher if it needs one.
pub fn examine(options: &Options) -> Result<(Program, Option<Launcher>)> {
    let program = Program::examine(&options.program, options.mode)?;
    let find = || Launcher::find(options.mpirun.as_deref(), program.mpi.as_ref());
    let launcher = program.mode.uses_mpi().then(find).transpose()?;
    Ok((program, launcher))
}

impl Plan {
    /// `None` in a copy that has handed its core to another.
    pub fn make(options: &Options, warn: Warn) -> Result<Option<Self>> {
        let Some(sites) = sites(options)? else { return Ok(None) };
        let (program, launcher) = examine(options)?;
        let (source, commands) = Source::open(&options.commands, program.mode, warn)?;
        let is_measured = options.measures && program.mode.uses_mpi();
        let shim = is_measured.then(locate_shim).flatten();
        if is_measured && shim.is_none() {
            warn("tasks will have no MPI efficiency: `lockstep doctor` says why PMPI is unusable");
        }
        let setup = Setup {
            version: VERSION.into(),
            mode: program.mode,
            program: program.text,
            launcher,
            rsh: options.rsh.clone(),
            shim,
            outdir: Outdir::create(&options.outdir)?,
            directory: std::env::current_dir().context("cannot find the working directory")?,
            environment: std::env::vars_os().collect(),
            timeout: options.timeout,
            grace: options.grace,
            pins: options.pins,
            slots: None,
            cpus: None,
        };
        Ok(Some(Self { source, commands, setup, sites }))
    }
}

/// `None` in each copy but the first, if a launcher has started several.
fn sites(options: &Options) -> Result<Option<Vec<Site>>> {
    if let Some(path) = &options.nodefile {
        let sites = nodefile::parse(&text::read(path, CONFIGURATION_LIMIT)?);
        let sites = sites.map_err(|error| error.in_file(path))?;
        ensure!(!sites.is_empty(), "{} names no node", path.display());
        // `lockstep submit -n` starts a copy on each slot.
        let slots: u64 = sites.iter().filter_map(|site| site.slots).map(u64::from).sum();
        let is_spare = Copy::detect(None).is_some_and(|copy| {
            copy.rank > 0 && (options.may_be_launched || u64::from(copy.size) == slots)
        });
        return Ok((!is_spare).then_some(sites));
    }
    let Some(copy) = Copy::detect(options.cores).filter(|_| options.may_be_launched) else {
        let here = Site { name: host_name(), slots: options.cores, cpus: None, is_here: true };
        return Ok(Some(vec![here]));
    };
    let outdir = Outdir::create(&options.outdir)?;
    match copy.rank {
        0 => copy.call(&outdir, options.cores).map(Some),
        _ => copy.answer(&outdir).map(|()| None),
    }
}

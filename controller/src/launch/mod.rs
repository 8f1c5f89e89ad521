//! Starts a submitted job's ranks through the launcher of its own MPI.
//!
//! Both steps run inside the job, as its user. `launch` is the job's command, and becomes the
//! launcher. `pin` is what that starts for each rank, and becomes the program on the rank's cores:
//! launchers bind as if they had the node to themselves, and each in its own way.

mod mapping;
pub mod programs;
pub mod traffic;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use lockstep_agent::keeper::{ALLOCATION_VARIABLE, NO_BINDING};
pub use lockstep_farm::mpirun::find_program;
use lockstep_farm::mpirun::{LinkedMpi, Mpirun};
use lockstep_model::{Allocation, Needs, NodeInfo};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::{Pid, geteuid};

use self::mapping::Plan;
use crate::cli::map::MappingOptions;
use crate::terminal::say;

pub const LAUNCH: &str = "launch";
pub const PIN: &str = "pin";

const LOCAL_RANK_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"];
const NOT_FOUND: u8 = 127;
/// How many words of a command may be the MPI program, as behind `env` or `valgrind`.
const MOST_WORDS: usize = 16;

/// How `submit` is told to start ranks.
#[derive(clap::Args)]
pub struct Options {
    /// With -n: the MPI launcher [default: the one that belongs to the program's MPI library]
    #[arg(long, value_name = "PROGRAM")]
    mpirun: Option<PathBuf>,
    #[command(flatten)]
    mapping: MappingOptions,
}

impl Options {
    /// For a job whose ranks, if any, are started by its own command.
    pub fn ensure_unmapped(&self) -> Result<()> {
        ensure!(self.mapping.are_absent(), "with --once, give the mapping options to your mpirun");
        Ok(())
    }

    /// Changes `needs` to suit the mapping. Returns the arguments of the `lockstep` that starts
    /// the ranks of `command`, which follows them, or `None` if the job has no ranks.
    pub fn prepare(
        &self,
        needs: &mut Needs,
        command: &[OsString],
        nodes: impl FnOnce() -> Result<Vec<NodeInfo>>,
    ) -> Result<Option<Vec<OsString>>> {
        let mpirun = self.mpirun.iter().flat_map(|path| ["--mpirun".into(), path.into()]);
        Ok(self.mapping.prepare(needs, command, nodes)?.map(|plan| {
            [LAUNCH.into()].into_iter().chain(mpirun).chain(plan).chain(["--".into()]).collect()
        }))
    }
}

#[derive(clap::Args)]
pub struct LaunchArgs {
    #[arg(long)]
    mpirun: Option<PathBuf>,
    #[command(flatten)]
    plan: Plan,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct PinArgs {
    /// Every rank's cores. Without them, ranks take the node's cores in order.
    #[arg(long)]
    seats: Vec<String>,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

fn allocation() -> Result<Allocation> {
    let path = PathBuf::from(
        std::env::var_os(ALLOCATION_VARIABLE).context("this works only inside a job")?,
    );
    let text = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(serde_json::from_slice(&text)?)
}

pub fn launch(LaunchArgs { mpirun, plan, command }: &LaunchArgs) -> Result<ExitCode> {
    let allocation = allocation()?;
    if find_program(&command[0], ".".as_ref()).is_none() {
        say(format_args!("cannot run {:?}: there is no such program", command[0]));
        return Ok(NOT_FOUND.into());
    }
    let launcher = match mpirun {
        Some(name) => Mpirun::named(name.as_os_str())?,
        None => Mpirun::suiting(linked_mpi(command).as_ref())?,
    };
    let mut start = Command::new(&launcher.path);
    if launcher.is_hydra() {
        // Each node has the job's environment already, with its own paths in it.
        start.arg("-genvnone").envs(NO_BINDING);
    } else if geteuid().is_root() {
        start.arg("--allow-run-as-root");
    }
    if plan.is_given() {
        plan.apply(&allocation, &launcher, command, &mut start)?;
    } else {
        // On several nodes, the job's environment names the hosts and our stand-in for ssh.
        let ranks: u32 = allocation.shares.iter().map(|share| share.ranks).sum();
        if !launcher.is_hydra() {
            start.args(["--map-by", "slot", "--bind-to", "none"]);
            if allocation.shares.len() == 1 {
                start.args(["--host", &format!("localhost:{ranks}")]);
            }
        }
        start.args(["-n", &ranks.to_string()]).arg(std::env::current_exe()?);
        start.args([PIN, "--"]).args(command);
    }
    Err(start.exec()).with_context(|| format!("cannot run {}", launcher.path.display()))
}

fn linked_mpi(command: &[OsString]) -> Option<LinkedMpi> {
    let mut words = command.iter().take(MOST_WORDS);
    words.find_map(|word| LinkedMpi::of(&find_program(word, ".".as_ref())?))
}

pub fn pin(PinArgs { seats, command }: &PinArgs) -> Result<ExitCode> {
    let Allocation { shares, cores_per_rank, .. } = allocation()?;
    let own = shares.first().map_or(&[][..], |share| &share.cores);
    let cores = if seats.is_empty() {
        let local_rank =
            LOCAL_RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        local_rank.and_then(|rank| own.chunks(cores_per_rank.max(1) as usize).nth(rank))
    } else {
        mapping::own_seat(seats).and_then(|places| own.get(places))
    };
    // Otherwise it has all the job's cores on this node.
    if let Some(cores) = cores {
        let mut cpus = CpuSet::new();
        cores.iter().flat_map(|core| &core.cpus).try_for_each(|&cpu| cpus.set(cpu))?;
        sched_setaffinity(Pid::this(), &cpus).context("cannot bind a rank to its cores")?;
    }
    let error = Command::new(&command[0]).args(&command[1..]).envs(NO_BINDING).exec();
    say(format_args!("cannot run {:?}: {error}", command[0]));
    Ok(NOT_FOUND.into())
}

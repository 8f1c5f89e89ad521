//! `lockstep farm`: its command line. The farm itself is in `lockstep_farm`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedI64ValueParser;
use clap::{ArgGroup, ValueEnum};
use lockstep_farm::{FarmMode, FarmOptions, MAX_SLOTS};
use lockstep_text::{terminal, units};

use super::json::JsonFlag;

pub const EXAMPLES: &str = "\
COMMANDS has a task on each line: ID RANKS COST [ARG ...]

  align7  4    1200  --in g7.fa   # exactly 4 cores
  align8  1-4  90    --in g8.fa   # from 1 to 4

Examples:
  lockstep farm ./align tasks.txt out
  lockstep farm --mode fork --cores 8 --timeout 2h --retries 1 'python3 fit.py' tasks.txt out
  lockstep farm --split-scheduler 16 ./libalign.so tasks.txt out
  lockstep submit -n 64 --once -- lockstep farm ./align tasks.txt out

Run the same command again to resume. The exit code is 0 if all tasks are done, 1 if any failed,
75 if some are unfinished, and 130 after Ctrl-C.";

const MPI_SCHEDULER: &str = "As in MPIScheduler";

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print the summary on standard output, in place of the progress log")))]
#[command(group = ArgGroup::new("scheduler").conflicts_with_all(["mode", "cores"]))]
pub struct Args {
    /// An executable or the start of a shell command; in split mode, a shared library
    program: String,
    /// The file that lists the tasks
    commands: PathBuf,
    /// Where logs, the checkpoint, the chart and the summary go
    outdir: PathBuf,
    /// What a task is [default: split for a library, mpi for an MPI program, else fork]
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<ModeName>,
    /// How many cores to use [default: all]
    #[arg(long, value_name = "N", value_parser = cores())]
    cores: Option<u32>,
    /// Run a failed task up to N more times
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Fail a task that runs for longer, such as 90s, 20m or 2h; a bare number is seconds
    #[arg(long, value_name = "TIME", value_parser = units::timeout)]
    timeout: Option<Duration>,
    /// How long a task has between SIGTERM and SIGKILL
    #[arg(long, value_name = "TIME", value_parser = units::timeout, default_value = "5s")]
    grace: Duration,
    /// On resuming, do not run the tasks that failed before
    #[arg(long)]
    skip_failed: bool,
    /// On resuming, keep the results although PROGRAM is at another path now
    #[arg(long)]
    same_program: bool,
    /// Let every task start on fewer cores than it asks for, as if RANKS were 1-RANKS
    #[arg(long)]
    shrink: bool,
    /// Do not confine tasks to their cores
    #[arg(long)]
    no_pin: bool,
    /// Preload nothing into MPI tasks, and so report no efficiency
    #[arg(long)]
    no_measure: bool,
    /// The MPI launcher, with any flags for it [default: the one that suits PROGRAM]
    #[arg(long, value_name = "PROGRAM")]
    mpirun: Option<String>,
    /// Use these nodes: lines of `NODE slots=N`
    #[arg(long, value_name = "FILE", env = "LOCKSTEP_NODEFILE")]
    nodefile: Option<PathBuf>,
    /// What starts a command on another node
    #[arg(long, value_name = "PROGRAM", env = "LOCKSTEP_RSH", default_value = "ssh")]
    rsh: String,
    /// Only check COMMANDS and PROGRAM; with --cores, forecast the load balance too
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    json: JsonFlag,

    /// The same as --mode split --cores N
    #[arg(long, value_name = "N", value_parser = cores(), group = "scheduler", help_heading = MPI_SCHEDULER)]
    split_scheduler: Option<u32>,
    /// The same as --mode onecore --cores N
    #[arg(long, value_name = "N", value_parser = cores(), group = "scheduler", help_heading = MPI_SCHEDULER)]
    onecore_scheduler: Option<u32>,
    /// The same as --mode fork --cores N
    #[arg(long, value_name = "N", value_parser = cores(), group = "scheduler", help_heading = MPI_SCHEDULER)]
    fork_scheduler: Option<u32>,
    /// End the farm at the first task that fails
    #[arg(long, help_heading = MPI_SCHEDULER)]
    jobs_failure_fatal: bool,
    /// In fork mode, add FLAG and the number of its cores to each task's arguments
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true, help_heading = MPI_SCHEDULER)]
    threads_arg: Option<String>,
    /// Write the progress log to this file, and not to standard output
    #[arg(long, value_name = "FILE", help_heading = MPI_SCHEDULER)]
    logs: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    /// An unmodified MPI program, with a rank on each of its cores
    Mpi,
    /// A command with some cores of one node
    Fork,
    /// A command with one core
    Onecore,
    /// A call of a library's dll_main or exportable_main, with no launch for each task
    Split,
}

impl Args {
    fn into_options(self) -> FarmOptions {
        let mode = self.mode.map(|name| match name {
            ModeName::Mpi => FarmMode::Mpi,
            ModeName::Fork => FarmMode::Fork,
            ModeName::Onecore => FarmMode::Onecore,
            ModeName::Split => FarmMode::Split,
        });
        let schedulers = [
            (FarmMode::Split, self.split_scheduler),
            (FarmMode::Onecore, self.onecore_scheduler),
            (FarmMode::Fork, self.fork_scheduler),
        ];
        let scheduler = schedulers.into_iter().find(|(_, cores)| cores.is_some());
        FarmOptions {
            mode: scheduler.map(|(mode, _)| mode).or(mode),
            cores: scheduler.map_or(self.cores, |(_, cores)| cores),
            program: self.program,
            commands: self.commands,
            outdir: self.outdir,
            nodefile: self.nodefile,
            rsh: self.rsh,
            mpirun: self.mpirun,
            retries: self.retries,
            timeout: self.timeout,
            grace: self.grace,
            failure_is_fatal: self.jobs_failure_fatal,
            skips_failed: self.skip_failed,
            is_same_program: self.same_program,
            shrinks: self.shrink,
            pins: !self.no_pin,
            measures: !self.no_measure,
            threads_arg: self.threads_arg,
            logs: self.logs,
            json: self.json.is_set,
            may_be_launched: scheduler.is_some(),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (only_checks, json, options) = (args.check, args.json, args.into_options());
    let warn = |text: &str| terminal::say(text);
    if !only_checks {
        return Ok(lockstep_farm::run(&options, &warn)?.exit_code().into());
    }
    let checked = lockstep_farm::check(&options, &warn)?;
    json.print(&checked, || checked.to_string())?;
    Ok(ExitCode::SUCCESS)
}

fn cores() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_SLOTS))
}

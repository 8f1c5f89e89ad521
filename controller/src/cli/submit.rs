//! `lockstep submit`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_launcher::find_program;
use lockstep_model::{
    Description, JobInfo, MAX_LINE_BYTES, MAX_NAME_BYTES, Needs, Reply, Request, StopWith,
    Submission,
};
use lockstep_report::JobCommand;
use lockstep_sched::cluster::WaitReason;
use lockstep_text::terminal::say;
use lockstep_text::units;

use super::json::JsonFlag;
use super::map::MappingOptions;
use crate::client::{Client, Unanswered, unexpected};
use crate::launch::{self, MappingRequest};
use crate::submit;

pub const EXAMPLES: &str = "\
With -n, PROGRAM is an MPI program, and its own launcher starts that many ranks. Without it, PROGRAM
is any command and runs once, on the job's first node; an mpirun in it finds the job's nodes.
The job's id is printed. Its output goes to lockstep-ID.out.

Examples:
  lockstep submit -n 128 --time 2h -- ./solver input.dat
  lockstep submit -n 8 -N 2 -c 4 --mem 16G -J hybrid -- ./solver
  lockstep submit -N 4 --exclusive -- ./workflow.sh";

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print the job as JSON, in place of its id")))]
pub struct Args {
    /// Start this many MPI ranks
    #[arg(short = 'n', long, visible_alias = "ntasks", alias = "np", value_name = "RANKS")]
    ranks: Option<u32>,
    /// With -n: only reserve room for the ranks, and run PROGRAM once, as sbatch runs a script
    #[arg(long, requires = "ranks")]
    once: bool,
    /// Use exactly this many nodes [default: as few as will do]
    #[arg(short = 'N', long)]
    nodes: Option<u32>,
    /// Put at most this many ranks on a node
    #[arg(long, visible_alias = "ntasks-per-node", value_name = "RANKS")]
    ranks_per_node: Option<u32>,
    /// Cores for each rank, or without -n for each node [default: 1]
    #[arg(short = 'c', long, visible_alias = "cpus-per-task", value_name = "CORES")]
    cores_per_rank: Option<u32>,
    /// The most memory on each node, such as 4G
    #[arg(long, alias = "memory", value_name = "SIZE", value_parser = units::memory)]
    mem: Option<u64>,
    /// Take whole nodes, and share them with no other job
    #[arg(long)]
    exclusive: bool,
    /// Use only these nodes, such as n[1-4]
    #[arg(short = 'w', long, value_name = "NODES")]
    nodelist: Option<String>,
    /// The time limit, such as 90s, 2h or 1:30:00; a bare number is minutes
    #[arg(long, value_name = "TIME", value_parser = units::time_limit)]
    time: Option<Duration>,
    /// The same as --time, but never a bare number
    #[arg(short = 't', value_name = "TIME", value_parser = unambiguous_time, conflicts_with = "time")]
    short_time: Option<Duration>,
    /// Higher goes first; only root may go above 0
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// The job's name [default: the program's]
    #[arg(short = 'J', long, visible_alias = "job-name")]
    name: Option<String>,
    /// Start it again, from the beginning, if one of its nodes is lost
    #[arg(long)]
    requeue: bool,
    /// Run it as soon as it has work, when it shares cores
    #[arg(long)]
    interactive: bool,
    /// How to stop it at the end of its turn: freeze, signal:NAME or never
    #[arg(long, value_name = "HOW")]
    stop_with: Option<StopWith>,
    /// 0 for a compute job or 1 for a comm job, then perhaps :1 to :5 for its pattern [default: as
    /// measured in the program's last run]
    #[arg(long, value_name = "CLASS[:PATTERN]")]
    comment: Option<lockstep_place::CommProfile>,
    /// Where its output goes; %j stands for its id
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Where its errors go [default: with its output]
    #[arg(short, long, value_name = "FILE")]
    error: Option<PathBuf>,
    /// Its working directory [default: this one]
    #[arg(short = 'D', long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Wait for it, and exit as it did
    #[arg(short = 'W', long)]
    wait: bool,
    #[command(flatten)]
    json: JsonFlag,
    #[command(flatten)]
    client: Client,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    /// With -n: the MPI launcher [default: the one that belongs to the program's MPI library]
    #[arg(long, value_name = "PROGRAM")]
    mpirun: Option<PathBuf>,
    #[command(flatten)]
    mapping: MappingOptions,
}

/// Refuses a bare number: our other commands read `-t 30` as milliseconds, and `sbatch` as minutes.
fn unambiguous_time(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(_) => Err("give a unit, as in 30m"),
        Err(_) => units::time_limit(text),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let job = send(args)?;
    args.json.print(&job, || format!("{}\n", job.id))?;
    if job.reason.as_deref() == Some(WaitReason::TooLarge.explanation()) {
        say(format_args!(
            "job {} will wait: {}; see `lockstep nodes`",
            job.id,
            WaitReason::TooLarge.explanation()
        ));
    }
    if args.wait {
        super::wait::wait_for(&args.client, job.id, false).map(ExitCode::from)
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

/// Submits the job, and returns once the controller has it on disk.
fn send(args: &Args) -> Result<JobInfo> {
    let directory = match &args.chdir {
        Some(given) => {
            given.canonicalize().with_context(|| format!("cannot find {}", given.display()))?
        }
        None => std::env::current_dir().context("cannot tell which directory this is")?,
    };
    let mut submission = submission(args, &directory)?;
    let nodes = || match args.client.request(Request::Nodes)? {
        Reply::Nodes(nodes) => Ok(nodes),
        other => unexpected(&other),
    };
    let (mpirun, mapping) = (args.mpirun.clone().map(Into::into), args.mapping.request()?);
    let launch = if args.once {
        let is_unmapped = mapping == MappingRequest::default();
        ensure!(is_unmapped, "with --once, give the mapping options to your mpirun");
        None
    } else {
        launch::prepare(mpirun, mapping, &args.command, &mut submission.needs, nodes)?
    };
    let script = submit::script(&args.command, &directory, launch)?;
    args.client.job(Request::Submit(submission.into(), script.into())).map_err(|error| match error
        .downcast_ref()
    {
        Some(Unanswered::Interrupted(_)) => {
            anyhow!("{error}; see `lockstep jobs` before you submit it again")
        }
        _ => error,
    })
}

fn submission(args: &Args, directory: &Path) -> Result<Submission> {
    let only_nodes = args
        .nodelist
        .as_deref()
        .map(lockstep_place::hostlist::expand)
        .transpose()
        .context("--nodelist")?;
    let needs = Needs {
        ranks: args.ranks,
        nodes: args.nodes,
        ranks_per_node: args.ranks_per_node,
        cores_per_rank: args.cores_per_rank,
        memory_bytes: args.mem,
        exclusive: args.exclusive,
        only_nodes: only_nodes.unwrap_or_default(),
    };
    needs.check().map_err(|reason| anyhow!(reason))?;
    let inherited =
        Description::from_environment(|name| std::env::var(name).ok()).map_err(|it| anyhow!(it))?;
    let flagged =
        Description { interactive: args.interactive.then_some(true), stop_with: args.stop_with };
    let command = JobCommand::Words(args.command.clone());
    let program =
        find_program(&args.command[0], directory).unwrap_or_else(|| (&args.command[0]).into());
    let cut = |mut text: String, most| {
        text.truncate(text.floor_char_boundary(most));
        text
    };
    Ok(Submission {
        name: args.name.clone().unwrap_or_else(|| cut(command.base_name(), MAX_NAME_BYTES)),
        command: cut(command.to_string(), MAX_LINE_BYTES),
        program: cut(
            program.canonicalize().unwrap_or(program).display().to_string(),
            MAX_LINE_BYTES,
        ),
        needs,
        time_limit_s: args.time.or(args.short_time).map(|time| time.as_secs_f64().ceil() as u64),
        priority: args.priority,
        requeue: args.requeue,
        comment: args.comment.map(|profile| profile.to_string()),
        description: flagged.or(inherited),
        logs: submit::logs(directory, args.output.as_deref(), args.error.as_deref())?,
    })
}

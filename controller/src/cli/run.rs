//! `lockstep run` and `lockstep corun`. The first is the second with one job and no freezer.

use std::ffi::OsString;
use std::net::TcpListener;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_agent::freezer::FreezerChoice;
use lockstep_agent::{AgentOptions, Caller, LocalAgent, SpawnRequest};
use lockstep_model::{Description, JobId};
use lockstep_report::{Destination, JobCommand, JobReport, Report, SharingReport, text};
use lockstep_sched::{LocalQueue, Policy};
use lockstep_sys::clock::now;
use lockstep_sys::process::Sleeper;

use crate::cli::describe::Describing;
use crate::cli::options::{self, Observing};
use crate::local;
use crate::local::interrupt::Interrupts;
use crate::terminal::{OWN_FAILURE, print, say, show};

pub const RUN_EXAMPLES: &str = "\
The job's input, output and exit code pass through. The summary goes to standard error.
Under sudo the job still runs as you, with your environment.

Examples:
  lockstep run -- mpirun -np 4 ./solver
  lockstep run --budget off --report solver.json -- mpirun -np 4 ./solver";

pub const CORUN_EXAMPLES: &str = "\
The first job reads standard input. The exit code is that of the first job, in the order given,
that failed.

Examples:
  lockstep corun 'mpirun -np 4 ./ocean' 'mpirun -np 4 ./atmosphere'
  lockstep corun --interactive 2 'mpirun ./long' 'mpirun ./short'
  lockstep corun -t 20ms --report both.json 'mpirun ./a > a.log' 'mpirun ./b > b.log'";

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    observing: Observing,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct CorunArgs {
    /// How the jobs share the cores
    #[arg(long, default_value = "adaptive", value_parser = options::policy())]
    policy: Policy,
    /// The length of a job's turn; a bare number is milliseconds
    #[arg(short = 't', long, default_value = "100ms", value_name = "TIME")]
    #[arg(value_parser = options::slice)]
    slice: Duration,
    /// How to freeze; `auto` takes the first of the others that works
    #[arg(long, default_value = "auto", value_parser = FreezerChoice::parser())]
    freezer: FreezerChoice,
    #[command(flatten)]
    describing: Describing,
    /// Serve Prometheus metrics here while the jobs run, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    #[command(flatten)]
    observing: Observing,
    /// One shell command for each job, in quotes
    #[arg(required = true, value_name = "COMMAND")]
    commands: Vec<OsString>,
}

/// Jobs, and how they share this machine.
struct Batch {
    commands: Vec<JobCommand>,
    /// For each, what the flags say of it and what its environment does.
    descriptions: Vec<(Description, Description)>,
    metrics: Option<String>,
    policy: Policy,
    slice: Duration,
    freezer: Option<FreezerChoice>,
    summarize: fn(&Report) -> String,
}

pub fn run(args: RunArgs) -> Result<ExitCode> {
    let batch = Batch {
        commands: vec![JobCommand::Words(args.command)],
        descriptions: vec![Default::default()],
        metrics: None,
        policy: Policy::None,
        slice: Duration::ZERO,
        freezer: None,
        summarize: |report| report.jobs.iter().map(text::of_job).collect(),
    };
    execute(&batch, &args.observing)
}

pub fn corun(args: CorunArgs) -> Result<ExitCode> {
    let is_blank = |line: &OsString| line.as_encoded_bytes().trim_ascii().is_empty();
    ensure!(!args.commands.iter().any(is_blank), "a job's command is empty");
    let lines: Vec<String> = args.commands.iter().map(|it| it.to_string_lossy().into()).collect();
    let descriptions = args.describing.jobs(&lines)?;
    let is_interactive =
        |&(flagged, inherited): &(Description, _)| flagged.or(inherited).is_interactive();
    if args.policy != Policy::Adaptive && descriptions.iter().any(is_interactive) {
        say("only the adaptive policy lets an interactive job go first");
    }
    let batch = Batch {
        descriptions,
        metrics: args.metrics,
        commands: args.commands.into_iter().map(JobCommand::Shell).collect(),
        policy: args.policy,
        slice: args.slice,
        freezer: args.policy.freezes().then_some(args.freezer),
        summarize: text::of_corun,
    };
    execute(&batch, &args.observing)
}

fn execute(batch: &Batch, observing: &Observing) -> Result<ExitCode> {
    let jobs = || (1..).map(JobId).zip(&batch.commands);
    let queue = LocalQueue::new(batch.policy, batch.slice, jobs().map(|(job, _)| job))?;
    let caller = (!observing.as_root).then(Caller::of_this_process).flatten();
    if caller.as_ref().is_some_and(|caller| caller.has_lost_environment) {
        say("your variables from before sudo cannot be found; pass them with `sudo -E`");
    }
    let check = || observing.report.iter().map(|path| Destination::check(path)).collect();
    let destinations: Vec<Destination> = as_owner(caller.as_ref(), check)?;
    let launch = |((job, command), &(flagged, inherited)): ((JobId, &JobCommand), _)| {
        let (program, args) = command.to_exec();
        // Jobs that read the same input would each get a random part of it.
        SpawnRequest { job, program, args, stdin: job == JobId(1), flagged, inherited }
    };
    let launches = jobs().zip(&batch.descriptions).map(launch).collect();
    let metrics = batch.metrics.as_deref().map(listen).transpose()?;

    // Forked while there is little of us to share.
    let witness = Sleeper::spawn().context("cannot start a process")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _in_runtime = runtime.enter();
    let options = AgentOptions { freezer: batch.freezer, metrics, ..AgentOptions::default() };
    let traces = destinations.iter().any(Destination::is_timeline);
    let mut agent = LocalAgent::start(observing.config(traces), options, caller.clone())?;
    agent.fallbacks.iter().for_each(say);
    let mut interrupts = Interrupts::listen(witness).context("cannot listen for signals")?;
    let began = now();
    let outcome = runtime.block_on(local::control(queue, launches, &mut agent, &mut interrupts))?;

    let sharing = SharingReport::new(batch.policy, batch.slice, agent.freezer)
        .after(outcome.stats.as_ref(), outcome.totals.clone());
    let ended = jobs().filter_map(|(job, command)| Some((command, outcome.ended.get(&job)?)));
    let reports = ended.map(|(command, end)| JobReport::of_local_job(command, end.clone()));
    let wall_s = now().since(began).as_secs_f64();
    let report = Report { sharing, wall_s, jobs: reports.collect() };
    let deliver = || Ok(deliver(&report, &destinations, observing, batch));
    let delivered = report.jobs.is_empty() || as_owner(caller.as_ref(), deliver)?;
    let skipped = batch.commands.len() - outcome.ended.len() - outcome.failed.len();
    if skipped > 0 {
        say(format_args!("interrupted: {skipped} of {} jobs never started", batch.commands.len()));
    }

    let failure = jobs().map(|(job, _)| outcome.exit_code(job)).find(|&code| code != 0);
    Ok(ExitCode::from(failure.unwrap_or(if delivered { 0 } else { OWN_FAILURE })))
}

/// Works on files as the user whose jobs these are.
fn as_owner<T: Send>(
    caller: Option<&Caller>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    match caller {
        Some(caller) => caller.with_their_files(work).context("cannot act as sudo's caller")?,
        None => work(),
    }
}

fn listen(address: &str) -> Result<TcpListener> {
    let listener = lockstep_sys::daemon::listen("--metrics", address)?;
    say(format_args!("serving metrics on http://{}/metrics", listener.local_addr()?));
    Ok(listener)
}

/// Tries every destination, files first since a terminal can block, and says if all worked.
fn deliver(report: &Report, files: &[Destination], observing: &Observing, batch: &Batch) -> bool {
    let mut results: Vec<Result<()>> = files.iter().map(|file| file.write(report)).collect();
    if observing.json {
        results.push(print_json(report).context("cannot print the report"));
    } else {
        show(&(batch.summarize)(report));
    }
    let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    errors.iter().for_each(|error| say(format_args!("{error:#}")));
    errors.is_empty()
}

fn print_json(report: &Report) -> Result<()> {
    Ok(print(&(serde_json::to_string(report)? + "\n"))?)
}

//! Runs a batch of jobs on this machine, from their launch to their report.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_agent::freezer::FreezerChoice;
use lockstep_agent::{AgentOptions, Caller, LocalAgent, SpawnRequest};
use lockstep_model::{Description, JobId, Unobserved};
use lockstep_observe::{ObserverConfig, RouteChoice};
use lockstep_report::{Destination, JobCommand, JobReport, Report, SharingReport};
use lockstep_sched::{LocalQueue, Policy};
use lockstep_sys::clock::now;
use lockstep_sys::process::Sleeper;
use lockstep_text::terminal::say;

use super::controller::control;
use super::deadlock;
use super::interrupt::Interrupts;
use super::other_nodes::{OtherNodes, SpreadJob};
use super::scratch::JobScratch;
use crate::exit::{DEADLOCKED, OWN_FAILURE};

/// Jobs, and how they share this machine.
pub struct LocalBatch {
    pub commands: Vec<JobCommand>,
    /// For each job, its description by the flags and its description by the environment.
    pub descriptions: Vec<(Description, Description)>,
    pub policy: Policy,
    pub slice: Duration,
    /// `None` if the policy never freezes a job.
    pub freezer: Option<FreezerChoice>,
    /// The address at which to serve metrics while the jobs run.
    pub metrics: Option<String>,
    /// Tracing is turned on here if one of `report_files` is a timeline.
    pub observer: ObserverConfig,
    pub report_files: Vec<PathBuf>,
    /// Under sudo, whether the jobs run as root and not as sudo's caller.
    pub as_root: bool,
    /// Whether to observe the only job on all nodes of the Slurm allocation that we are in.
    pub spans_nodes: bool,
    /// If set, the only job is ended once its proved deadlock has lasted this long.
    pub end_deadlock_after: Option<Duration>,
}

/// Runs the jobs, writes their report and gives it to `print`. Returns the code to exit with.
pub fn run(batch: LocalBatch, print: impl Fn(&Report) -> io::Result<()> + Send) -> Result<u8> {
    let jobs = || (1..).map(JobId).zip(&batch.commands);
    let queue = LocalQueue::new(batch.policy, batch.slice, jobs().map(|(job, _)| job))?;
    let caller = (!batch.as_root).then(Caller::of_this_process).flatten();
    if caller.as_ref().is_some_and(|caller| caller.has_lost_environment) {
        say("your variables from before sudo cannot be found; pass them with `sudo -E`");
    }
    let check = || batch.report_files.iter().map(|path| Destination::check(path)).collect();
    let destinations: Vec<Destination> = as_owner(caller.as_ref(), check)?;
    let traces = destinations.iter().any(Destination::is_timeline);
    ensure!(
        !traces || batch.observer.route != RouteChoice::Sample,
        "a timeline needs each call, which --probe sample does not see; use --probe pmpi or ebpf"
    );
    let scratch = as_owner(caller.as_ref(), || Ok(make_scratch(&batch, caller.as_ref())))?;
    let launch = |((job, command), &(flagged, inherited)): ((JobId, &JobCommand), _)| {
        let (program, args) = command.to_exec();
        let variables = scratch.get(&job).map(JobScratch::variables).unwrap_or_default();
        // Jobs that read the same input would each get a random part of it.
        SpawnRequest { job, program, args, variables, stdin: job == JobId(1), flagged, inherited }
    };
    let launches = jobs().zip(&batch.descriptions).map(launch).collect();
    let metrics = batch.metrics.as_deref().map(listen).transpose()?;

    // Forked before the agent starts, so that it holds few of our pages and descriptors.
    let witness = Sleeper::spawn().context("cannot start a process")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _in_runtime = runtime.enter();
    let options = AgentOptions { freezer: batch.freezer, metrics, ..AgentOptions::default() };
    let mut agent =
        LocalAgent::start(ObserverConfig { traces, ..batch.observer }, options, caller.clone())?;
    for fallback in &agent.fallbacks {
        say(fallback);
    }
    let other_nodes = batch.spans_nodes.then(|| OtherNodes::start(&agent.observer));
    let other_nodes = other_nodes.transpose().unwrap_or_else(|error| {
        say(format_args!("only this node is observed: {error:#}"));
        None
    });
    let mut interrupts = Interrupts::listen(witness).context("cannot listen for signals")?;
    let began = now();
    let mut job =
        SpreadJob { observer: Arc::clone(&agent.observer), others: other_nodes.flatten() };
    let run = || {
        let outcome = runtime.block_on(control(queue, launches, &mut agent, &mut interrupts));
        (outcome, now().since(began).as_secs_f64())
    };
    let ((outcome, wall_s), was_deadlocked) = match batch.commands.len() {
        1 => deadlock::watching(&mut job, batch.end_deadlock_after, run),
        _ => (run(), false),
    };
    as_owner(caller.as_ref(), move || {
        drop(scratch);
        Ok(())
    })?;
    let outcome = outcome?;
    let mut others = job.others.map(OtherNodes::finish).unwrap_or_default();
    let has_others = others.iter().any(|totals| !totals.ranks.is_empty());

    let sharing = SharingReport::new(batch.policy, batch.slice, agent.freezer)
        .after(outcome.stats.as_ref(), outcome.totals.clone());
    let ended = jobs().filter_map(|(job, command)| Some((command, outcome.ended.get(&job)?)));
    // Jobs that run together share the allocation, so none of them answers for all of it.
    let allocated_cores = (batch.commands.len() == 1).then(slurm_cores).flatten();
    let reports = ended.map(|(command, end)| {
        let mut end = end.clone();
        end.totals.allocated_cores = allocated_cores;
        end.totals.unobserved.retain(|it| !has_others || it.cause != Unobserved::ELSEWHERE);
        JobReport::of_spread_job(command, end, std::mem::take(&mut others))
    });
    let report = Report { sharing, wall_s, jobs: reports.collect() };
    let deliver = || Ok(deliver(&report, &destinations, print));
    let delivered = report.jobs.is_empty() || as_owner(caller.as_ref(), deliver)?;
    let skipped = batch.commands.len() - outcome.ended.len() - outcome.failed.len();
    if skipped > 0 {
        say(format_args!("interrupted: {skipped} of {} jobs never started", batch.commands.len()));
    }

    let failure = jobs().map(|(job, _)| outcome.exit_code(job)).find(|&code| code != 0);
    Ok(was_deadlocked.then_some(DEADLOCKED).or(failure).unwrap_or(if delivered {
        0
    } else {
        OWN_FAILURE
    }))
}

/// A directory for each of several jobs. If `TMPDIR` is unusable, they run as they would without us.
fn make_scratch(batch: &LocalBatch, caller: Option<&Caller>) -> BTreeMap<JobId, JobScratch> {
    let theirs = |caller: &Caller| caller.environment.get(OsStr::new("TMPDIR")).cloned();
    let tmpdir = caller.map_or_else(|| std::env::var_os("TMPDIR"), theirs);
    let tmpdir = tmpdir.filter(|it| !it.is_empty()).map(PathBuf::from);
    let jobs = (1..).map(JobId).take(batch.commands.len()).filter(|_| batch.commands.len() > 1);
    jobs.filter_map(|job| Some((job, JobScratch::new(tmpdir.as_deref()).ok()?))).collect()
}

/// The cores of the Slurm job that we run in. Slurm counts hardware threads, of which its other
/// nodes are taken to have as many in a core as this one.
fn slurm_cores() -> Option<u32> {
    let cpus = lockstep_launcher::slurm_job_cpus(|name| std::env::var(name).ok())?;
    let hardware = lockstep_sys::hardware::read(None).ok()?;
    Some(cpus / hardware.cores.first()?.cpus.len() as u32)
}

/// Does `work` with the file permissions of sudo's caller, if there is one.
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

/// Writes the report to each file and then prints it, since a terminal can block.
/// One failure does not stop the rest. Returns whether all of it worked.
pub(super) fn deliver(
    report: &Report,
    files: &[Destination],
    print: impl Fn(&Report) -> io::Result<()>,
) -> bool {
    let mut errors: Vec<_> = files.iter().filter_map(|file| file.write(report).err()).collect();
    errors.extend(print(report).context("cannot print the report").err());
    for error in &errors {
        say(format_args!("{error:#}"));
    }
    errors.is_empty()
}

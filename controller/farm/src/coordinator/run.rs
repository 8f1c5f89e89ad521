//! The coordinator's event loop: feeds the scheduler, sends the tasks that it starts to workers,
//! and records how they end.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use lockstep_sched::farm::{
    CorePool, FarmScheduler, PoolCore, TaskFate, TaskId, TaskOutcome, TaskStart,
};
use nix::sys::signal::Signal;

use super::plan::FarmPlan;
use super::progress::{FarmProgress, ProgressDisplay};
use super::workers::Workers;
use crate::input::commands::TaskList;
use crate::input::commands_file::CommandsFile;
use crate::input::demands::DemandFitter;
use crate::options::{FarmMode, FarmOptions, Warn};
use crate::output::directory::Outdir;
use crate::output::journal::{AttemptRecord, Journal, TaskStatus};
use crate::output::provenance;
use crate::output::summary::{CoreUsage, FarmStatus, FarmSummary, TaskCounts};
use crate::output::timeline::FarmTimeline;
use crate::process::signals;
use crate::protocol::{TaskAssignment, TaskEnd, TaskResult, WorkerEvent, WorkerRequest};

/// How often the progress bar is redrawn and the commands file is checked for new lines.
const TICK: Duration = Duration::from_millis(250);
/// How long after the grace period we wait for workers to report that stopped tasks have ended.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs a farm until nothing is left to do, or it is interrupted.
pub fn run(options: &FarmOptions, warn: Warn) -> Result<FarmStatus> {
    let began = Instant::now();
    let Some(plan) = FarmPlan::make(options, warn)? else { return Ok(FarmStatus::Done) };
    let FarmPlan { source, commands, setup, nodes } = plan;
    let _claim = setup.outdir.claim()?;
    let knows_program = provenance::is_known(&setup.outdir);
    let program = provenance::register(&setup.outdir, &options.program, options.is_same_program)?;
    let mut journal = Journal::open(&setup.outdir, &program, &commands)?;
    if !knows_program && journal.entries().iter().any(|entry| !entry.is_due) {
        warn(
            "the output directory has no programs.json, so its results are assumed to be this program's",
        );
    }
    if options.skips_failed {
        journal.skip_failed();
    }
    for note in journal.notes() {
        warn(&note);
    }

    signals::catch()?;
    let mut workers = Workers::start(&nodes, &setup, warn)?;
    workers.limit(options.cores.unwrap_or(u32::MAX));
    let sockets = workers.0.iter().map(|node| node.cores.iter().map(|core| core.socket).collect());
    let pool = CorePool::new(sockets, setup.mode.uses_mpi());
    if let Some(asked) = options.cores.filter(|&asked| asked > pool.size() && pool.size() > 0) {
        warn(&format!("the nodes have only {} of the {asked} cores", pool.size()));
    }
    let mut coordinator = Coordinator {
        options,
        mode: setup.mode,
        began,
        progress: ProgressDisplay::open(options, warn)?,
        timeline: FarmTimeline::new(
            workers.0.iter().map(|node| (node.name.clone(), node.cores.len())),
        ),
        demands: DemandFitter::new(setup.mode, pool.widest(), options.shrinks),
        cores: pool.size(),
        farm: FarmScheduler::new(pool, options.retries),
        counts: TaskCounts::default(),
        usage: CoreUsage::default(),
        running: HashMap::new(),
        stop: None,
        is_broken: false,
        source,
        commands,
        journal,
        workers,
    };
    coordinator.begin()?;
    coordinator.event_loop()?;
    coordinator.finish(&setup.outdir)
}

struct Coordinator<'a> {
    options: &'a FarmOptions,
    mode: FarmMode,
    began: Instant,
    source: CommandsFile,
    commands: TaskList,
    demands: DemandFitter,
    farm: FarmScheduler,
    workers: Workers,
    cores: u32,
    /// The running tasks, each with the node whose worker runs it.
    running: HashMap<TaskId, (usize, TaskStart)>,
    journal: Journal,
    progress: ProgressDisplay<'a>,
    timeline: FarmTimeline,
    counts: TaskCounts,
    usage: CoreUsage,
    /// Set once the farm is stopping: the status that it will end with, and since when.
    stop: Option<(FarmStatus, Instant)>,
    /// Whether a node was lost to a fault that the next run would meet again.
    is_broken: bool,
}

impl Coordinator<'_> {
    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn begin(&mut self) -> Result<()> {
        self.handle_signal();
        if self.stop.is_none() {
            self.admit(0);
            self.source.ensure_no_bad_lines()?;
        }
        self.counts = TaskCounts::of(self.journal.entries());
        self.journal.list_failed(&self.commands, false)?;
        self.progress.begin(self.counts, self.mode, self.cores);
        self.farm.choose_rule_by_dry_runs();
        Ok(())
    }

    /// Passes the tasks from index `first` on to the scheduler: those that are due to run, and the
    /// times of those that finished in an earlier run.
    fn admit(&mut self, first: usize) {
        let warn = |text: &str| self.progress.warn(text);
        let (mut first_resized, mut resized) = (None, 0);
        for ((id, task), entry) in self.commands.since(first).zip(&self.journal.entries()[first..])
        {
            match (self.demands.of(&task), entry.core_seconds) {
                (Ok(demand), _) if entry.is_due => {
                    self.farm.add(id, demand);
                    if let Some(problem) = self.demands.resize_warning(&task) {
                        first_resized.get_or_insert(problem);
                        resized += 1;
                    }
                }
                (Err(problem), _) if entry.is_due => self.source.refuse(problem, &warn),
                (Ok(demand), Some(used)) if !entry.has_failed() => {
                    self.farm.learn_from_earlier_run(demand, used.into());
                }
                _ => {}
            }
        }
        if let Some(problem) = first_resized {
            let more = format!(", and {} more get a different number too", resized - 1);
            warn(&(self.source.locate(problem) + if resized > 1 { &more } else { "" }));
        }
    }

    /// Admits tasks that were appended to the commands file.
    fn admit_appended(&mut self, is_final: bool) {
        let known = self.commands.len();
        self.source.follow(&mut self.commands, is_final, &|text| self.progress.warn(text));
        self.journal.grow(self.commands.len());
        self.admit(known);
        self.counts.total = self.commands.len();
    }

    fn event_loop(&mut self) -> Result<()> {
        let mut next_tick = Instant::now();
        loop {
            if self.stop.is_none() {
                for start in self.farm.schedule(self.now()) {
                    self.start(start);
                }
            }
            if self.running.is_empty() {
                let known = self.commands.len();
                if self.stop.is_none() {
                    self.admit_appended(true);
                }
                if self.commands.len() == known {
                    return Ok(());
                }
                continue;
            }
            let events = self.workers.wait(next_tick.saturating_duration_since(Instant::now()))?;
            self.handle_signal();
            for (node, event) in events {
                match event {
                    Some(WorkerEvent::Ended { task, result }) => self.end(TaskId(task), result)?,
                    Some(WorkerEvent::Leaving { reason }) => self.lose(node, &reason),
                    Some(WorkerEvent::Ready { .. } | WorkerEvent::Heartbeat) => {}
                    None => self.abandon_worker(node, "its worker exited")?,
                }
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                for node in self.workers.drop_silent(TICK) {
                    self.abandon_worker(node, "its worker does not answer")?;
                }
                let (seconds_left, running) = (self.farm.time_left(self.now()), self.running.len());
                self.progress.show(&FarmProgress { counts: self.counts, running, seconds_left });
                let timeout = self.options.grace.saturating_add(STOP_TIMEOUT);
                match self.stop {
                    Some((_, since)) if since.elapsed() > timeout => return Ok(()),
                    Some(_) => {}
                    None => self.admit_appended(false),
                }
            }
        }
    }

    fn handle_signal(&mut self) {
        let Some(signal) = signals::take() else { return };
        match self.stop {
            None => {
                self.progress.warn(&format!("got {signal}: stopping the running tasks"));
                self.stop_all(if signal == Signal::SIGINT {
                    FarmStatus::Cancelled
                } else {
                    FarmStatus::Unfinished
                });
            }
            // A second Ctrl-C kills the tasks at once. Signals within one tick count as one,
            // because `timeout` signals both its child and its process group.
            Some((_, since)) if signal == Signal::SIGINT && since.elapsed() > TICK => {
                self.workers.send_to_all(&WorkerRequest::StopAll { at_once: true });
            }
            Some(_) => {}
        }
    }

    fn stop_all(&mut self, ending: FarmStatus) {
        self.stop.get_or_insert((ending, Instant::now()));
        self.workers.send_to_all(&WorkerRequest::StopAll { at_once: false });
    }

    fn start(&mut self, start: TaskStart) {
        let (task, first) = (self.commands.get(start.task), start.cores[0]);
        let spans = start.cores.iter().any(|core| core.node != first.node);
        let node =
            (0..first.node).find(|&node| spans && self.is_in_use(node)).unwrap_or(first.node);
        let args = match self.options.threads_arg.as_ref().filter(|_| self.mode == FarmMode::Fork) {
            Some(flag) => format!("{} {flag} {}", task.args, start.cores.len()),
            None => task.args.into(),
        };
        let hosts = self.workers.hosts(&start.cores).map(|(name, count)| (name.into(), count));
        let cpus = |core: &PoolCore| self.workers.0[core.node].cores[core.index].cpus.clone();
        let assignment = TaskAssignment {
            task: start.task.0,
            id: task.id.into(),
            args,
            attempt: start.attempt,
            slot: (first.node, first.index),
            cores_here: start.cores.iter().filter(|core| core.node == node).count(),
            hosts: hosts.collect(),
            cores: start.cores.iter().map(cpus).collect(),
        };
        self.progress.started(&assignment);
        self.workers.send(node, &WorkerRequest::Start(assignment));
        self.running.insert(start.task, (node, start));
    }

    fn end(&mut self, id: TaskId, result: TaskResult) -> Result<()> {
        let Some((worker, start)) = self.running.remove(&id) else { return Ok(()) };
        let TaskResult { end, seconds, efficiency } = result;
        let (status, exit_code) = match &end {
            TaskEnd::Exited(0) => (TaskStatus::Done, Some(0)),
            TaskEnd::Exited(code) | TaskEnd::Crashed(code) => (TaskStatus::Failed, Some(*code)),
            TaskEnd::Signalled(signal) => (TaskStatus::Failed, Some(128 + signal)),
            TaskEnd::TimedOut => (TaskStatus::Timeout, None),
            TaskEnd::Stopped => (TaskStatus::Unfinished, None),
            TaskEnd::Broken(reason) => {
                self.is_broken = true;
                self.lose(worker, reason);
                (TaskStatus::Unfinished, None)
            }
        };
        let outcome = match status {
            TaskStatus::Done => TaskOutcome::Succeeded { seconds },
            TaskStatus::Failed | TaskStatus::Timeout => TaskOutcome::Failed,
            TaskStatus::Unfinished => TaskOutcome::Interrupted,
        };
        let fate = self.farm.end(id, outcome);
        self.timeline.add(id, &start.cores, self.now(), seconds, status, efficiency);
        self.usage.add(seconds * start.cores.len() as f64, efficiency);
        if status == TaskStatus::Unfinished {
            return Ok(());
        }

        let (task, will_retry) = (self.commands.get(id), fate == Some(TaskFate::Requeued));
        let unix_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let microseconds = |seconds: f64| Some((seconds * 1e6).round() / 1e6);
        let record = AttemptRecord {
            status,
            attempt: Some(start.attempt),
            exit_code,
            cores: Some(start.cores.len() as u32),
            hosts: self.workers.hosts(&start.cores).map(|(name, _)| name).collect(),
            start_unix_s: microseconds(unix_now - seconds),
            wall_s: microseconds(seconds),
            efficiency,
            ..self.journal.blank(&task)
        };
        self.journal.record(id, &record, will_retry)?;
        self.counts.done += usize::from(fate == Some(TaskFate::Done));
        self.counts.failed += usize::from(fate == Some(TaskFate::Failed));
        self.progress.ended(task.id, &end, seconds, will_retry, self.counts);
        if fate == Some(TaskFate::Failed) && self.options.failure_is_fatal {
            self.stop_all(FarmStatus::Failed);
        }
        Ok(())
    }

    fn is_in_use(&self, node: usize) -> bool {
        !self.workers.0[node].cores.is_empty() && !self.farm.pool().is_lost(node)
    }

    /// Takes a node out of use, and stops the tasks that have cores on it.
    fn lose(&mut self, node: usize, reason: &str) {
        let was_in_use = self.is_in_use(node);
        self.farm.lose_node(node);
        if !was_in_use || self.stop.is_some() {
            return;
        }
        self.progress.warn(&format!("lost node {}: {reason}", self.workers.0[node].name));
        for (worker, TaskStart { task, cores, .. }) in self.running.values() {
            if cores.iter().any(|core| core.node == node) {
                self.workers.send(*worker, &WorkerRequest::Stop { task: task.0 });
            }
        }
    }

    /// Gives up on a worker that has died or is silent, and requeues its tasks.
    fn abandon_worker(&mut self, node: usize, reason: &str) -> Result<()> {
        self.lose(node, reason);
        let orphans = self.running.values().filter(|(worker, _)| *worker == node);
        let orphans: Vec<TaskId> = orphans.map(|(_, start)| start.task).collect();
        for task in orphans {
            self.end(task, TaskEnd::Stopped.into())?;
        }
        Ok(())
    }

    fn finish(self, outdir: &Outdir) -> Result<FarmStatus> {
        let (counts, wall_s) = (TaskCounts::of(self.journal.entries()), self.now());
        let ending = match self.stop {
            Some((ending, _)) if counts.unfinished > 0 => ending,
            _ if self.farm.waiting() > 0 => FarmStatus::Unfinished,
            _ if counts.failed > 0 || self.source.refused > 0 => FarmStatus::Failed,
            _ => FarmStatus::Done,
        };
        let summary = FarmSummary::new(ending, self.mode, self.cores, wall_s, counts, &self.usage);
        self.journal.list_failed(&self.commands, true)?;
        self.timeline.save(outdir, &summary, &self.commands)?;
        summary.save(outdir, &self.commands, &self.journal)?;
        let is_stuck = self.is_broken && self.farm.pool().size() == 0 && self.stop.is_none();
        ensure!(!is_stuck, "no node can run tasks");
        self.progress.finish(&summary, outdir)?;
        Ok(ending)
    }
}

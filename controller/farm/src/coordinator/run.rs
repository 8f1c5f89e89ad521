//! Runs a farm: feeds the scheduler, hands its starts to workers, and records their ends.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use lockstep_sched::farm::{Core, Farm, Fate, Outcome, Pool, Start, TaskId};
use nix::sys::signal::Signal;

use super::plan::Plan;
use super::progress::{Progress, Standing};
use super::workers::Nodes;
use crate::input::commands::Commands;
use crate::input::commands_file::Source;
use crate::input::demands::Demands;
use crate::options::{Mode, Options, Warn};
use crate::output::directory::Outdir;
use crate::output::journal::{Journal, Record, Status};
use crate::output::provenance;
use crate::output::summary::{Counts, Ending, Summary, Usage};
use crate::output::timeline::Chart;
use crate::process::signals;
use crate::protocol::{Assignment, End, Order, Report, TaskResult};

/// How often the progress is shown and the commands file looked at.
const TICK: Duration = Duration::from_millis(250);
/// How long past their grace we wait to hear that stopped tasks have ended.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

/// Runs a farm until nothing is left to do, or it is interrupted.
pub fn run(options: &Options, warn: Warn) -> Result<Ending> {
    let began = Instant::now();
    let Some(plan) = Plan::make(options, warn)? else { return Ok(Ending::Done) };
    let Plan { source, commands, setup, sites } = plan;
    let _claim = setup.outdir.claim()?;
    let knows_program = provenance::is_known(&setup.outdir);
    let program = provenance::register(&setup.outdir, &options.program, options.is_same_program)?;
    let mut journal = Journal::open(&setup.outdir, &program, &commands)?;
    if !knows_program && journal.entries().iter().any(|entry| !entry.is_due) {
        warn(
            "the directory does not say where its program was; its results are taken for this one's",
        );
    }
    if options.skips_failed {
        journal.skip_failed();
    }
    journal.notes().iter().for_each(|note| warn(note));

    signals::catch()?;
    let mut nodes = Nodes::start(&sites, &setup, warn)?;
    nodes.limit(options.cores.unwrap_or(u32::MAX));
    let sockets = nodes.0.iter().map(|node| node.cores.iter().map(|core| core.socket).collect());
    let pool = Pool::new(sockets, setup.mode.uses_mpi());
    if let Some(asked) = options.cores.filter(|&asked| asked > pool.size() && pool.size() > 0) {
        warn(&format!("the nodes have only {} of the {asked} cores", pool.size()));
    }
    let mut coordinator = Coordinator {
        options,
        mode: setup.mode,
        began,
        progress: Progress::open(options, warn)?,
        chart: Chart::new(nodes.0.iter().map(|node| (node.name.clone(), node.cores.len()))),
        demands: Demands::new(setup.mode, pool.widest(), options.shrinks),
        cores: pool.size(),
        farm: Farm::new(pool, options.retries),
        counts: Counts::default(),
        usage: Usage::default(),
        running: HashMap::new(),
        stop: None,
        is_broken: false,
        source,
        commands,
        journal,
        nodes,
    };
    coordinator.begin()?;
    coordinator.work()?;
    coordinator.conclude(&setup.outdir)
}

struct Coordinator<'a> {
    options: &'a Options,
    mode: Mode,
    began: Instant,
    source: Source,
    commands: Commands,
    demands: Demands,
    farm: Farm,
    nodes: Nodes,
    cores: u32,
    /// Each with the node whose worker runs it.
    running: HashMap<TaskId, (usize, Start)>,
    journal: Journal,
    progress: Progress<'a>,
    chart: Chart,
    counts: Counts,
    usage: Usage,
    /// Why nothing more starts, and since when.
    stop: Option<(Ending, Instant)>,
    /// Whether a node was lost to a fault that the next run would meet again.
    is_broken: bool,
}

impl Coordinator<'_> {
    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn begin(&mut self) -> Result<()> {
        self.hear_signal();
        if self.stop.is_none() {
            self.admit(0);
            self.source.ensure_sound()?;
        }
        self.counts = Counts::of(self.journal.entries());
        self.journal.list_failed(&self.commands, false)?;
        self.progress.begin(self.counts, self.mode, self.cores);
        self.farm.rehearse();
        Ok(())
    }

    /// Tells the scheduler of the tasks from the one at `first` on.
    fn admit(&mut self, first: usize) {
        let warn = |text: &str| self.progress.warn(text);
        let (mut surprise, mut surprises) = (None, 0);
        for ((id, task), entry) in self.commands.since(first).zip(&self.journal.entries()[first..])
        {
            match (self.demands.of(&task), entry.core_seconds) {
                (Ok(demand), _) if entry.is_due => {
                    self.farm.add(id, demand);
                    if let Some(problem) = self.demands.surprise(&task) {
                        surprise.get_or_insert(problem);
                        surprises += 1;
                    }
                }
                (Err(problem), _) if entry.is_due => self.source.refuse(problem, &warn),
                (Ok(demand), Some(used)) if !entry.has_failed() => {
                    self.farm.recall(demand, used.into());
                }
                _ => {}
            }
        }
        if let Some(problem) = surprise {
            let more = format!(", and so for {} more", surprises - 1);
            warn(&(self.source.locate(problem) + if surprises > 1 { &more } else { "" }));
        }
    }

    /// Whether any tasks have been added to the commands file.
    fn admit_arrivals(&mut self, last_call: bool) -> bool {
        let known = self.commands.len();
        self.source.follow(&mut self.commands, last_call, &|text| self.progress.warn(text));
        self.journal.grow(self.commands.len());
        self.admit(known);
        self.counts.total = self.commands.len();
        self.commands.len() > known
    }

    fn work(&mut self) -> Result<()> {
        let mut next_tick = Instant::now();
        loop {
            if self.stop.is_none() {
                for start in self.farm.schedule(self.now()) {
                    self.start(start);
                }
            }
            if self.running.is_empty() {
                if self.stop.is_some() || !self.admit_arrivals(true) {
                    return Ok(());
                }
                continue;
            }
            let reports = self.nodes.wait(next_tick.saturating_duration_since(Instant::now()))?;
            self.hear_signal();
            for (node, report) in reports {
                match report {
                    Some(Report::Ended { task, result }) => self.end(TaskId(task), result)?,
                    Some(Report::Leaving { reason }) => self.lose(node, &reason),
                    Some(Report::Ready { .. } | Report::Alive) => {}
                    None => self.bury(node, "its worker has gone")?,
                }
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                for node in self.nodes.drop_silent(TICK) {
                    self.bury(node, "its worker does not answer")?;
                }
                let (seconds_left, running) = (self.farm.time_left(self.now()), self.running.len());
                self.progress.show(&Standing { counts: self.counts, running, seconds_left });
                let patience = self.options.grace.saturating_add(STOP_PATIENCE);
                match self.stop {
                    Some((_, since)) if since.elapsed() > patience => return Ok(()),
                    Some(_) => {}
                    None => _ = self.admit_arrivals(false),
                }
            }
        }
    }

    fn hear_signal(&mut self) {
        let Some(signal) = signals::take() else { return };
        match self.stop {
            None => {
                self.progress.warn(&format!("got {signal}: stopping the running tasks"));
                self.halt(if signal == Signal::SIGINT {
                    Ending::Cancelled
                } else {
                    Ending::Unfinished
                });
            }
            // Signals that come together are one: `timeout` signals its child, and then its group.
            Some((_, since)) if signal == Signal::SIGINT && since.elapsed() > TICK => {
                self.nodes.send_to_all(&Order::StopAll { at_once: true });
            }
            Some(_) => {}
        }
    }

    fn halt(&mut self, ending: Ending) {
        self.stop.get_or_insert((ending, Instant::now()));
        self.nodes.send_to_all(&Order::StopAll { at_once: false });
    }

    fn start(&mut self, start: Start) {
        let (task, first) = (self.commands.get(start.task), start.cores[0]);
        let spans = start.cores.iter().any(|core| core.node != first.node);
        let node =
            (0..first.node).find(|&node| spans && self.is_in_use(node)).unwrap_or(first.node);
        let args = match self.options.threads_arg.as_ref().filter(|_| self.mode == Mode::Fork) {
            Some(flag) => format!("{} {flag} {}", task.args, start.cores.len()),
            None => task.args.into(),
        };
        let hosts = self.nodes.hosts(&start.cores).map(|(name, count)| (name.into(), count));
        let cpus = |core: &Core| self.nodes.0[core.node].cores[core.index].cpus.clone();
        let assignment = Assignment {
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
        self.nodes.send(node, &Order::Start(assignment));
        self.running.insert(start.task, (node, start));
    }

    fn end(&mut self, id: TaskId, result: TaskResult) -> Result<()> {
        let Some((worker, start)) = self.running.remove(&id) else { return Ok(()) };
        let TaskResult { end, seconds, efficiency } = result;
        let (status, exit_code) = match &end {
            End::Exited(0) => (Status::Done, Some(0)),
            End::Exited(code) | End::Crashed(code) => (Status::Failed, Some(*code)),
            End::Signalled(signal) => (Status::Failed, Some(128 + signal)),
            End::TimedOut => (Status::Timeout, None),
            End::Stopped => (Status::Unfinished, None),
            End::Broken(reason) => {
                self.is_broken = true;
                self.lose(worker, reason);
                (Status::Unfinished, None)
            }
        };
        let outcome = match status {
            Status::Done => Outcome::Succeeded { seconds },
            Status::Failed | Status::Timeout => Outcome::Failed,
            Status::Unfinished => Outcome::Interrupted,
        };
        let fate = self.farm.end(id, outcome);
        self.chart.add(id, &start.cores, self.now(), seconds, status, efficiency);
        self.usage.add(seconds * start.cores.len() as f64, efficiency);
        if status == Status::Unfinished {
            return Ok(());
        }

        let (task, will_retry) = (self.commands.get(id), fate == Some(Fate::Requeued));
        let unix_now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let microseconds = |seconds: f64| Some((seconds * 1e6).round() / 1e6);
        let record = Record {
            status,
            attempt: Some(start.attempt),
            exit_code,
            cores: Some(start.cores.len() as u32),
            hosts: self.nodes.hosts(&start.cores).map(|(name, _)| name).collect(),
            start_unix_s: microseconds(unix_now - seconds),
            wall_s: microseconds(seconds),
            efficiency,
            ..self.journal.blank(&task)
        };
        self.journal.record(id, &record, will_retry)?;
        self.counts.done += usize::from(fate == Some(Fate::Done));
        self.counts.failed += usize::from(fate == Some(Fate::Failed));
        self.progress.ended(task.id, &end, seconds, will_retry, self.counts);
        if fate == Some(Fate::Failed) && self.options.failure_is_fatal {
            self.halt(Ending::Failed);
        }
        Ok(())
    }

    fn is_in_use(&self, node: usize) -> bool {
        !self.nodes.0[node].cores.is_empty() && !self.farm.pool().is_lost(node)
    }

    /// Gives a node no more tasks, and stops those that have cores there.
    fn lose(&mut self, node: usize, reason: &str) {
        let was_in_use = self.is_in_use(node);
        self.farm.lose_node(node);
        if !was_in_use || self.stop.is_some() {
            return;
        }
        self.progress.warn(&format!("cannot go on using {}: {reason}", self.nodes.0[node].name));
        for (worker, Start { task, cores, .. }) in self.running.values() {
            if cores.iter().any(|core| core.node == node) {
                self.nodes.send(*worker, &Order::Stop { task: task.0 });
            }
        }
    }

    /// For a worker that will never report on its tasks.
    fn bury(&mut self, node: usize, reason: &str) -> Result<()> {
        self.lose(node, reason);
        let orphans = self.running.values().filter(|(worker, _)| *worker == node);
        let orphans: Vec<TaskId> = orphans.map(|(_, start)| start.task).collect();
        orphans.into_iter().try_for_each(|task| self.end(task, End::Stopped.into()))
    }

    fn conclude(self, outdir: &Outdir) -> Result<Ending> {
        let (counts, wall_s) = (Counts::of(self.journal.entries()), self.now());
        let ending = match self.stop {
            Some((ending, _)) if counts.unfinished > 0 => ending,
            _ if self.farm.waiting() > 0 => Ending::Unfinished,
            _ if counts.failed > 0 || self.source.refused > 0 => Ending::Failed,
            _ => Ending::Done,
        };
        let summary = Summary::new(ending, self.mode, self.cores, wall_s, counts, &self.usage);
        self.journal.list_failed(&self.commands, true)?;
        self.chart.save(outdir, &summary, &self.commands)?;
        summary.save(outdir, &self.commands, &self.journal)?;
        let is_stuck = self.is_broken && self.farm.pool().size() == 0 && self.stop.is_none();
        ensure!(!is_stuck, "no node can run tasks");
        self.progress.finish(&summary, outdir)?;
        Ok(ending)
    }
}

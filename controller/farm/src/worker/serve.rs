//! The worker's main loop.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, BufRead};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::context::WorkerContext;
use super::persistent_world::{self, Crews};
use super::slot::Slot;
use super::watchdog::Watch;
use super::{command_task, cores, variables};
use crate::options::Mode;
use crate::process::signals;
use crate::protocol::{Assignment, End, Order, Report, Setup, TaskResult, VERSION, receive, send};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A longer gap between ticks means that the whole job was suspended, which is not a task's fault.
const SUSPENSION: Duration = Duration::from_secs(1);
/// With the coordinator gone, the next run may already be waiting for the tasks to end.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);

const RSH_VARIABLE: &str = "LOCKSTEP_RSH";

struct Worker {
    context: WorkerContext,
    crews: Crews,
}

pub fn serve() -> Result<ExitCode> {
    let mut orders = io::stdin().lock();
    if let Err(error) = serve_orders(&mut orders) {
        report(&Report::Leaving { reason: format!("{error:#}") });
    }
    Ok(ExitCode::SUCCESS)
}

fn serve_orders(orders: &mut impl BufRead) -> Result<()> {
    let mismatch = "it has another version of Lockstep";
    let Some(mut setup): Option<Setup> = receive(orders).context(mismatch)? else { return Ok(()) };
    ensure!(setup.version == VERSION, mismatch);
    // Each node of a job has its own copy of the cluster's stand-in for `ssh`.
    let is_stand_in = setup.environment.contains(&(RSH_VARIABLE.into(), (&setup.rsh).into()));
    setup.rsh = std::env::var(RSH_VARIABLE).ok().filter(|_| is_stand_in).unwrap_or(setup.rsh);
    // SAFETY: no other thread has started.
    let exported = unsafe { variables::adopt(&setup.environment) };
    std::env::set_current_dir(&setup.directory)
        .with_context(|| format!("it cannot enter {}", setup.directory.display()))?;
    let _share = setup.outdir.share()?;
    signals::catch()?;
    let (cores, cpus) = cores::offer(&setup)?;
    let watch = Watch::new(setup.timeout);
    let context = WorkerContext { setup, own_program: std::env::current_exe()?, exported, watch };
    let worker = Worker { context, crews: Crews::new(cores.len()) };
    report(&Report::Ready { cores, cpus });

    thread::scope(|scope| {
        let (_ticking, hangup) = mpsc::channel::<()>();
        let worker = &worker;
        scope.spawn(move || worker.keep_time(&hangup));
        let outcome = worker.obey(orders, scope);
        worker.context.watch.stop_all(worker.context.setup.grace.min(ORPHAN_GRACE));
        outcome
    })
}

/// If the coordinator has gone, our input says so.
fn report(report: &Report) {
    let _ = send(io::stdout().lock(), report);
}

impl Worker {
    fn obey<'a>(&'a self, orders: &mut impl BufRead, scope: &'a Scope<'a, '_>) -> Result<()> {
        let mut slots = HashMap::new();
        while let Some(order) = receive(orders)? {
            match order {
                Order::Start(assignment) => {
                    let slot = match slots.entry(assignment.slot) {
                        Entry::Occupied(slot) => slot.into_mut(),
                        Entry::Vacant(slot) => {
                            let (sender, assignments) = mpsc::channel();
                            let serve = || self.run_in_turn(assignments);
                            thread::Builder::new().spawn_scoped(scope, serve)?;
                            slot.insert(sender)
                        }
                    };
                    self.context.watch.admit(assignment.task);
                    slot.send(assignment)?;
                }
                Order::Stop { task } => self.context.watch.stop(task, self.context.setup.grace),
                Order::StopAll { at_once: true } => self.context.watch.stop_all(Duration::ZERO),
                Order::StopAll { at_once: false } => {
                    self.context.watch.stop_all(self.context.setup.grace)
                }
            }
        }
        Ok(())
    }

    /// Enforces deadlines until `hangup` closes and no task is left.
    fn keep_time(&self, hangup: &mpsc::Receiver<()>) {
        let (mut is_leaving, mut last_tick, mut last_beat) =
            (false, Instant::now(), Instant::now());
        loop {
            if hangup.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Disconnected) {
                if self.context.watch.is_idle() {
                    return self.crews.dismiss_all();
                }
                thread::sleep(TICK / 10);
            }
            if let Some(signal) = signals::heard().filter(|_| !is_leaving) {
                is_leaving = true;
                report(&Report::Leaving { reason: format!("its worker got {signal}") });
                self.context.watch.stop_all(self.context.setup.grace);
            }
            if last_beat.elapsed() > HEARTBEAT {
                last_beat = Instant::now();
                report(&Report::Alive);
            }
            let gap = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
            if gap > SUSPENSION {
                self.context.watch.postpone(gap);
            }
            self.context.watch.enforce(self.context.setup.grace);
        }
    }

    /// Runs the tasks that start on one core.
    fn run_in_turn(&self, assignments: mpsc::Receiver<Assignment>) {
        let mut slot = None;
        for assignment in assignments {
            let task = assignment.task;
            let result = self.run(&assignment, &mut slot);
            let mut result = result.unwrap_or_else(|it| End::Broken(format!("{it:#}")).into());
            // A batch system signals every process of a job, and the task may have heard first.
            let imposed =
                self.context.watch.release(task).or(signals::heard().map(|_| End::Stopped));
            if let Some(end) = imposed {
                (result.end, result.efficiency) = (end, None);
            }
            report(&Report::Ended { task, result });
        }
    }

    fn run(&self, task: &Assignment, slot: &mut Option<Slot>) -> Result<TaskResult> {
        if signals::heard().is_some() || self.context.watch.is_stopped(task.task) {
            return Ok(End::Stopped.into());
        } else if self.context.setup.mode == Mode::Split {
            return persistent_world::call(&self.context, &self.crews, task);
        }
        let slot = match slot {
            Some(slot) => slot,
            None => slot.insert(Slot::start(&self.context.own_program)?),
        };
        command_task::run(&self.context, slot, task)
    }
}

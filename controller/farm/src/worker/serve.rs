//! The worker's main loop, its timer thread, and a thread for each slot.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, BufRead};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::context::WorkerContext;
use super::persistent_world::{self, IdleWorlds};
use super::slot::SlotProcess;
use super::watchdog::Watchdog;
use super::{command_task, cores, variables};
use crate::options::FarmMode;
use crate::process::signals;
use crate::protocol::{
    TaskAssignment, TaskEnd, TaskResult, VERSION, WorkerEvent, WorkerRequest, WorkerSetup, receive,
    send,
};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// A longer gap between ticks means that the whole job was suspended. That time does not count
/// towards a task's timeout.
const SUSPENSION: Duration = Duration::from_secs(1);
/// The longest grace period once the coordinator has gone, since the next run may already be
/// waiting for the tasks to end.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);

const RSH_VARIABLE: &str = "LOCKSTEP_RSH";

struct FarmWorker {
    context: WorkerContext,
    idle_worlds: IdleWorlds,
}

pub fn serve() -> Result<ExitCode> {
    let mut requests = io::stdin().lock();
    if let Err(error) = serve_requests(&mut requests) {
        report(&WorkerEvent::Leaving { reason: format!("{error:#}") });
    }
    Ok(ExitCode::SUCCESS)
}

fn serve_requests(requests: &mut impl BufRead) -> Result<()> {
    let mismatch = "its worker runs another version of Lockstep";
    let Some(mut setup): Option<WorkerSetup> = receive(requests).context(mismatch)? else {
        return Ok(());
    };
    ensure!(setup.version == VERSION, mismatch);
    // In a cluster job each node has its own copy of the rsh agent, so use this node's.
    let is_rsh_agent = setup.environment.contains(&(RSH_VARIABLE.into(), (&setup.rsh).into()));
    setup.rsh = std::env::var(RSH_VARIABLE).ok().filter(|_| is_rsh_agent).unwrap_or(setup.rsh);
    // SAFETY: no other thread has started.
    let exported = unsafe { variables::adopt(&setup.environment) };
    std::env::set_current_dir(&setup.directory)
        .with_context(|| format!("its worker cannot enter {}", setup.directory.display()))?;
    let _share = setup.outdir.share()?;
    signals::catch()?;
    let (cores, cpus) = cores::offer(&setup)?;
    let watchdog = Watchdog::new(setup.timeout);
    let context =
        WorkerContext { setup, own_program: std::env::current_exe()?, exported, watchdog };
    let worker = FarmWorker { context, idle_worlds: IdleWorlds::new(cores.len()) };
    report(&WorkerEvent::Ready { cores, cpus });

    thread::scope(|scope| {
        let (_ticking, hangup) = mpsc::channel::<()>();
        let worker = &worker;
        scope.spawn(move || worker.run_timers(&hangup));
        let outcome = worker.handle_requests(requests, scope);
        worker.context.watchdog.stop_all(worker.context.setup.grace.min(ORPHAN_GRACE));
        outcome
    })
}

/// Sends an event to the coordinator. Errors are ignored: if it has gone, standard input closes.
fn report(event: &WorkerEvent) {
    let _ = send(io::stdout().lock(), event);
}

impl FarmWorker {
    fn handle_requests<'a>(
        &'a self,
        requests: &mut impl BufRead,
        scope: &'a Scope<'a, '_>,
    ) -> Result<()> {
        let mut slots = HashMap::new();
        while let Some(request) = receive(requests)? {
            match request {
                WorkerRequest::Start(assignment) => {
                    let slot = match slots.entry(assignment.slot) {
                        Entry::Occupied(slot) => slot.into_mut(),
                        Entry::Vacant(slot) => {
                            let (sender, assignments) = mpsc::channel();
                            let serve = || self.run_slot(assignments);
                            thread::Builder::new().spawn_scoped(scope, serve)?;
                            slot.insert(sender)
                        }
                    };
                    self.context.watchdog.admit(assignment.task);
                    slot.send(assignment)?;
                }
                WorkerRequest::Stop { task } => {
                    self.context.watchdog.stop(task, self.context.setup.grace)
                }
                WorkerRequest::StopAll { at_once: true } => {
                    self.context.watchdog.stop_all(Duration::ZERO)
                }
                WorkerRequest::StopAll { at_once: false } => {
                    self.context.watchdog.stop_all(self.context.setup.grace)
                }
            }
        }
        Ok(())
    }

    /// Sends heartbeats and enforces deadlines, until `hangup` closes and no task is left.
    fn run_timers(&self, hangup: &mpsc::Receiver<()>) {
        let (mut is_leaving, mut last_tick, mut last_heartbeat) =
            (false, Instant::now(), Instant::now());
        loop {
            if hangup.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Disconnected) {
                if self.context.watchdog.is_idle() {
                    return self.idle_worlds.shut_down_all();
                }
                thread::sleep(TICK / 10);
            }
            if let Some(signal) = signals::received().filter(|_| !is_leaving) {
                is_leaving = true;
                report(&WorkerEvent::Leaving { reason: format!("its worker got {signal}") });
                self.context.watchdog.stop_all(self.context.setup.grace);
            }
            if last_heartbeat.elapsed() > HEARTBEAT_INTERVAL {
                last_heartbeat = Instant::now();
                report(&WorkerEvent::Heartbeat);
            }
            let gap = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
            if gap > SUSPENSION {
                self.context.watchdog.postpone(gap);
            }
            self.context.watchdog.enforce(self.context.setup.grace);
        }
    }

    /// Runs, one after another, the tasks whose first core is this slot.
    fn run_slot(&self, assignments: mpsc::Receiver<TaskAssignment>) {
        let mut slot = None;
        for assignment in assignments {
            let task = assignment.task;
            let result = self.run(&assignment, &mut slot);
            let mut result = result.unwrap_or_else(|it| TaskEnd::Broken(format!("{it:#}")).into());
            // A batch system signals every process of a job, so the task may have died of the
            // signal before the watchdog stopped it. That is no failure of the task.
            let imposed = self
                .context
                .watchdog
                .release(task)
                .or(signals::received().map(|_| TaskEnd::Stopped));
            if let Some(end) = imposed {
                (result.end, result.efficiency) = (end, None);
            }
            report(&WorkerEvent::Ended { task, result });
        }
    }

    fn run(&self, task: &TaskAssignment, slot: &mut Option<SlotProcess>) -> Result<TaskResult> {
        if signals::received().is_some() || self.context.watchdog.is_stopped(task.task) {
            return Ok(TaskEnd::Stopped.into());
        } else if self.context.setup.mode == FarmMode::Split {
            return persistent_world::call(&self.context, &self.idle_worlds, task);
        }
        let slot = match slot {
            Some(slot) => slot,
            None => slot.insert(SlotProcess::start(&self.context.own_program)?),
        };
        command_task::run(&self.context, slot, task)
    }
}

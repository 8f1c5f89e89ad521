//! The process that runs a farm's tasks on one node. It obeys standard input, and ends them all
//! when that closes.
//!
//! Each running task has a thread, which hands it to a `slot` or to a `crew` and waits for its end.

mod cores;
mod crew;
mod process;
mod slot;
mod variables;
mod watch;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsString;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_model::{Efficiency, RankTotals};
use tempfile::TempDir;

pub use self::cores::{affinity, pin};
use self::crew::Crews;
use self::slot::Slot;
pub use self::slot::serve as serve_slot;
use self::watch::Watch;
use crate::launcher::Launch;
use crate::protocol::{Assignment, End, Order, Report, Setup, TaskResult, VERSION, receive, send};
use crate::rank::Times;
use crate::{HELPER_ARGUMENT, Mode, roll_call, signals};

const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A longer gap between ticks means that the whole job was suspended, which is not a task's fault.
const SUSPENSION: Duration = Duration::from_secs(1);
/// With the coordinator gone, the next run may already be waiting for the tasks to end.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);
/// Launchers put sockets in their temporary directory, and a socket's path has 107 bytes at most.
const MAX_TMPDIR_BYTES: usize = 24;

const RSH_VARIABLE: &str = "LOCKSTEP_RSH";

struct Worker {
    setup: Setup,
    own_program: PathBuf,
    /// The variables that came from the coordinator.
    exported: Vec<OsString>,
    watch: Watch,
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
    let worker = Worker {
        own_program: std::env::current_exe()?,
        exported,
        watch: Watch::new(setup.timeout),
        crews: Crews::new(cores.len()),
        setup,
    };
    report(&Report::Ready { cores, cpus });

    thread::scope(|scope| {
        let (_ticking, hangup) = mpsc::channel::<()>();
        let worker = &worker;
        scope.spawn(move || worker.keep_time(&hangup));
        let outcome = worker.obey(orders, scope);
        worker.watch.stop_all(worker.setup.grace.min(ORPHAN_GRACE));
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
                    self.watch.admit(assignment.task);
                    slot.send(assignment)?;
                }
                Order::Stop { task } => self.watch.stop(task, self.setup.grace),
                Order::StopAll { at_once: true } => self.watch.stop_all(Duration::ZERO),
                Order::StopAll { at_once: false } => self.watch.stop_all(self.setup.grace),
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
                if self.watch.is_idle() {
                    return self.crews.dismiss_all();
                }
                thread::sleep(TICK / 10);
            }
            if let Some(signal) = signals::heard().filter(|_| !is_leaving) {
                is_leaving = true;
                report(&Report::Leaving { reason: format!("its worker got {signal}") });
                self.watch.stop_all(self.setup.grace);
            }
            if last_beat.elapsed() > HEARTBEAT {
                last_beat = Instant::now();
                report(&Report::Alive);
            }
            let gap = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
            if gap > SUSPENSION {
                self.watch.postpone(gap);
            }
            self.watch.enforce(self.setup.grace);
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
            let imposed = self.watch.release(task).or(signals::heard().map(|_| End::Stopped));
            if let Some(end) = imposed {
                (result.end, result.efficiency) = (end, None);
            }
            report(&Report::Ended { task, result });
        }
    }

    fn run(&self, task: &Assignment, slot: &mut Option<Slot>) -> Result<TaskResult> {
        if signals::heard().is_some() || self.watch.is_stopped(task.task) {
            return Ok(End::Stopped.into());
        } else if self.setup.mode == Mode::Split {
            return crew::call(self, task);
        }
        let slot = match slot {
            Some(slot) => slot,
            None => slot.insert(Slot::start(&self.own_program)?),
        };
        process::run(self, slot, task)
    }

    /// The words that launch this program in a `role` on each of a task's cores.
    fn launch(&self, task: &Assignment, scratch: &Path, role: [&str; 2]) -> Result<Vec<OsString>> {
        let launcher = self.setup.launcher.as_ref().context("there is no launcher")?;
        let is_crowded = task.cores.iter().any(Vec::is_empty);
        // Launchers know their own node only by its host name.
        let mut hosts = task.hosts.clone();
        if task.cores_here > 0 {
            hosts[0].0 = roll_call::host_name();
        }
        let launch = Launch {
            hosts: &hosts,
            rsh: &self.setup.rsh,
            scratch,
            is_crowded,
            exported: &self.exported,
        };
        let mut words = launcher.words(&launch)?;
        words.extend([self.own_program.clone().into(), HELPER_ARGUMENT.into()]);
        words.extend(role.map(Into::into));
        Ok(words)
    }
}

fn scratch_directory() -> Result<TempDir> {
    let usual = std::env::temp_dir();
    let is_short = usual.as_os_str().len() <= MAX_TMPDIR_BYTES && usual.is_absolute();
    let parent = if is_short { usual } else { "/tmp".into() };
    TempDir::with_prefix_in("farm", &parent)
        .with_context(|| format!("cannot make a directory in {}", parent.display()))
}

/// `None` unless every rank was measured: a figure for some would pass for the task's.
fn efficiency(ranks: impl Iterator<Item = Option<Times>>) -> Option<Efficiency> {
    let totals = |Times { wall_s, mpi_s }| RankTotals { wall_s, mpi_s, ..RankTotals::default() };
    Efficiency::of(&ranks.map(|times| times.map(totals)).collect::<Option<Vec<_>>>()?)
}

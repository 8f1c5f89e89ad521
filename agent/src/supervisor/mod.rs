//! Obeys the controller, and does all that is too slow for the engine: launching, making cgroups
//! and moving processes.
//!
//! This file has the loop, and the end of every job. A job is [`local`], [`managed`] or [`external`];
//! all three have [`leaves`] and are counted in a [`usage`] sample.

mod external;
mod job;
mod leaves;
mod local;
mod managed;
mod meter;
mod rank_search;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{
    Exit, JobId, JobResult, Plans, SharingTotals, Slot, Time, ToAgent, ToController,
};
use lockstep_observe::Observer;
use lockstep_sys::clock::now;
use nix::sys::signal::Signal;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use self::job::{Launched, Leader};
use self::managed::Concluded;
pub(crate) use self::managed::{Keeper, Node};
use self::usage::Schedule;
use crate::Caller;
use crate::freezer::Freezer;
use crate::keeper::Status;
use crate::time_slicer::{SlicerCommand, SlicerEvent, Step, TimeSlicerThread};

/// How often jobs are looked at while they share cores or are ending.
const TICK: Duration = Duration::from_millis(250);
/// How often the controller hears of the jobs.
const BEAT: Duration = Duration::from_secs(1);

/// News from the agent's other threads.
pub(crate) enum Event {
    /// A process took a step, or is gone.
    Process(JobId, u32, Option<Step>),
    Exited(JobId, Exit, Time),
    /// The keeper with this process id has a new status, or has gone.
    Keeper(JobId, u32, Option<Status>),
    Engine(SlicerEvent),
}

/// What sharing cores needs. The engine is dropped first, so that cgroups are removed thawed.
pub(crate) struct Sharing {
    pub(crate) engine: TimeSlicerThread,
    pub(crate) freezer: Freezer,
}

pub(crate) struct Supervisor {
    sharing: Option<Sharing>,
    observer: Arc<Observer>,
    events: UnboundedSender<Event>,
    jobs: BTreeMap<JobId, Launched>,
    node: Option<Node>,
    caller: Option<Caller>,
    concluded: BTreeMap<JobId, Concluded>,
    facts: Vec<ToController>,
    /// Those of the latest plans.
    slots: Vec<Slot>,
    /// How often the controller wants to hear what jobs are doing.
    usage_interval: Option<Duration>,
    schedule: Schedule,
    cores: u32,
    totals: watch::Sender<SharingTotals>,
}

impl Supervisor {
    pub(crate) fn new(
        sharing: Option<Sharing>,
        node: Option<Node>,
        caller: Option<Caller>,
        observer: Arc<Observer>,
        events: UnboundedSender<Event>,
        totals: watch::Sender<SharingTotals>,
    ) -> Self {
        let (jobs, concluded, facts, slots, usage_interval, schedule) = Default::default();
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        Self {
            sharing,
            observer,
            events,
            jobs,
            node,
            caller,
            concluded,
            facts,
            slots,
            usage_interval,
            schedule,
            cores,
            totals,
        }
    }

    /// Runs until the controller goes. Jobs that are left then run on, thawed.
    pub(crate) async fn run(
        mut self,
        mut orders: Receiver<ToAgent>,
        mut events: UnboundedReceiver<Event>,
        controller: Sender<ToController>,
    ) {
        let [mut ticks, mut beats] = [TICK, BEAT].map(|period| {
            let mut interval = tokio::time::interval(period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        });
        let inherited = self.node.as_mut().map(|node| std::mem::take(&mut node.inherited));
        inherited.into_iter().flatten().for_each(|contact| self.attend(contact, true));
        loop {
            let ticking =
                self.jobs.values().any(|job| self.sharing.is_some() || job.exit.is_some());
            let pause = self.census_due().map(|due| due.since(now()));
            tokio::select! {
                order = orders.recv() => match order {
                    Some(order) => self.obey(order),
                    None => return,
                },
                Some(event) = events.recv() => self.handle(event),
                _ = ticks.tick(), if ticking => {
                    self.find_plain_commands();
                    self.tell_engine(SlicerCommand::Totals);
                }
                _ = beats.tick(), if self.node.is_some() => self.beat(),
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {
                    self.begin_census();
                }
            }
            // The observer's last words on a job may be queued behind its exit.
            if events.is_empty() {
                self.retire_ended_jobs();
            }
            for fact in std::mem::take(&mut self.facts) {
                if controller.send(fact).await.is_err() {
                    return;
                }
            }
        }
    }

    fn obey(&mut self, order: ToAgent) {
        match order {
            ToAgent::Launch(launch) => self.launch(&launch),
            ToAgent::Plans(plans) => self.follow_plans(plans),
            ToAgent::Prepare(grant) => self.prepare(*grant),
            ToAgent::Begin(job, peers) => self.begin(job, peers),
            ToAgent::Track { job, local, adopted } => self.track(job, local, adopted),
            ToAgent::Forget(job) => self.forget(job),
            ToAgent::SendInventory => self.recount(),
            ToAgent::Signal { job, signal, group_signalled_at } => {
                self.tell_engine(SlicerCommand::Release(job));
                if let (Some(job), Ok(signal)) = (self.jobs.get_mut(&job), Signal::try_from(signal))
                {
                    job.signal(signal, group_signalled_at);
                }
            }
            ToAgent::Kill(job) => {
                self.tell_engine(SlicerCommand::Release(job));
                self.jobs.get_mut(&job).map(Launched::kill);
            }
        }
    }

    fn follow_plans(&mut self, plans: Plans) {
        let slots: Vec<Slot> = plans.plans.iter().flat_map(|plan| plan.slots.clone()).collect();
        // Which slot comes first depends on when the plan arrived.
        if slots.len() != self.slots.len() || !slots.iter().all(|slot| self.slots.contains(slot)) {
            self.slots_changed();
        }
        (self.slots, self.usage_interval) = (slots, plans.usage_interval);
        self.tell_engine(SlicerCommand::Plans(plans));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Process(job, pid, step) => self.follow_process(job, pid, step),
            Event::Exited(id, exit, at) => {
                self.tell_engine(SlicerCommand::Release(id));
                if let Some(job) = self.jobs.get_mut(&id) {
                    job.exit = Some((exit, at));
                }
            }
            Event::Keeper(job, pid, status) => self.hear_keeper(job, pid, status),
            Event::Engine(SlicerEvent::Fact(fact)) => {
                if let ToController::Schedulable { job, schedulable } = fact {
                    self.jobs.entry(job).and_modify(|job| job.schedulable = schedulable);
                }
                self.facts.push(fact);
            }
            Event::Engine(SlicerEvent::Counted(at, frozen)) => self.finish_census(at, &frozen),
            Event::Engine(SlicerEvent::Totals(totals)) => _ = self.totals.send_replace(totals),
            Event::Engine(SlicerEvent::WarningDue(id)) => {
                self.jobs.get(&id).map(Launched::warn);
                self.tell_engine(SlicerCommand::Warned(id));
            }
            Event::Engine(SlicerEvent::LeafRemoved(job, part)) => self.clear_away(job, part),
            Event::Engine(SlicerEvent::Retired(job, frozen)) => self.conclude(job, frozen),
        }
    }

    fn retire_ended_jobs(&mut self) {
        let over = self.jobs.iter_mut().filter(|(_, job)| !job.retiring && job.is_over(now()));
        for (&id, job) in over {
            job.retiring = true;
            match &self.sharing {
                Some(sharing) => sharing.engine.orders.send(SlicerCommand::Retire(id)),
                None => {
                    _ = self.events.send(Event::Engine(SlicerEvent::Retired(id, Duration::ZERO)))
                }
            }
        }
    }

    /// The last step of a job, once nothing of it is frozen.
    fn conclude(&mut self, id: JobId, frozen: Duration) {
        let Some(mut job) = self.jobs.remove(&id) else {
            // It never started.
            self.sharing.iter_mut().for_each(|sharing| sharing.freezer.remove_job(id));
            return;
        };
        let mut totals = self.observer.finish(id);
        if let Some(search) =
            job.search.take().filter(|_| totals.ranks.is_empty() && totals.unobserved.is_empty())
        {
            totals.unobserved = search.reasons();
        }
        if let Some(Sharing { freezer, .. }) = &mut self.sharing {
            freezer.remove_whole(job.leader.id());
            freezer.remove_job(id);
            self.facts.push(ToController::Totals(self.totals.borrow().clone()));
        }
        let Some((exit, ended)) = job.exit else { return };
        let (wall, description) = (ended.since(job.began), job.description());
        let exit = Some(exit).filter(|_| job.leader.knows_exit());
        let end = JobResult {
            job: id,
            exit,
            wall,
            frozen: frozen.min(wall),
            description,
            totals,
            trouble: None,
        };
        match job.leader {
            Leader::Child(mut child) => {
                // Its status is known already.
                let _ = child.wait();
                self.facts.push(ToController::Ended(end.into()));
            }
            Leader::Keeper(keeper) => self.hold_conclusion(end, Some(keeper)),
            Leader::Found { .. } => self.hold_conclusion(end, None),
        }
    }

    fn tell_engine(&self, order: SlicerCommand) {
        if let Some(sharing) = &self.sharing {
            sharing.engine.orders.send(order);
        }
    }
}

fn runs_freely(job: JobId, cause: &dyn std::fmt::Display) -> ToController {
    ToController::Warning(format!("job {job} cannot be frozen and runs freely: {cause}"))
}

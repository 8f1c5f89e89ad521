//! The controller for one machine: it connects a scheduler to an agent in this process.

pub mod interrupt;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::{Context, Result};
use lockstep_agent::Agent;
use lockstep_model::{
    JobId, JobResult, Launch, Plan, Plans, SharingTotals, ToAgent, ToController, UsageSample,
};
use lockstep_sched::{Account, Action, Event, Scheduler};
use lockstep_sys::clock::now;
use nix::sys::signal::Signal;

use crate::local::interrupt::{GRACE, Interrupt, Interrupts};
use crate::terminal::say;

/// What became of the jobs. One that an interruption kept from starting is in neither map.
#[derive(Default)]
pub struct Outcome {
    pub ended: BTreeMap<JobId, JobResult>,
    /// The exit codes of those that could not start.
    pub failed: BTreeMap<JobId, u8>,
    pub interrupted_by: Option<Signal>,
    pub account: Option<Account>,
    pub totals: Option<SharingTotals>,
}

impl Outcome {
    /// As a shell would have it.
    pub fn exit_code(&self, job: JobId) -> u8 {
        let ended = self.ended.get(&job).and_then(|end| end.exit).map(|exit| exit.code());
        let skipped = self.interrupted_by.map(|signal| 128 | signal as u8);
        ended.or(self.failed.get(&job).copied()).or(skipped).unwrap_or_default()
    }
}

struct Controller {
    scheduler: Scheduler,
    waiting: BTreeMap<JobId, Launch>,
    running: BTreeSet<JobId>,
    /// As the agent last heard them.
    plans: Plans,
    outbox: VecDeque<ToAgent>,
    outcome: Outcome,
}

/// Runs until every job has ended.
pub async fn control(
    scheduler: Scheduler,
    launches: Vec<Launch>,
    agent: &mut Agent,
    interrupts: &mut Interrupts,
) -> Result<Outcome> {
    const AGENT_LOST: &str = "the agent has failed; the jobs run on, unobserved";
    let mut controller = Controller {
        scheduler,
        waiting: launches.into_iter().map(|launch| (launch.job, launch)).collect(),
        running: BTreeSet::new(),
        plans: Plans::default(),
        outbox: VecDeque::new(),
        outcome: Outcome::default(),
    };
    while !controller.scheduler.is_done() {
        controller.poll_scheduler();
        let pause = controller.scheduler.deadline().map(|deadline| deadline.since(now()));
        tokio::select! {
            biased;
            interrupt = interrupts.next() => controller.handle_interrupt(interrupt),
            room = agent.orders.reserve(), if !controller.outbox.is_empty() => {
                let room = room.ok().context(AGENT_LOST)?;
                if let Some(order) = controller.outbox.pop_front() {
                    room.send(order);
                }
            }
            fact = agent.facts.recv() => controller.handle_fact(fact.context(AGENT_LOST)?),
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
    Ok(Outcome { account: controller.scheduler.account().cloned(), ..controller.outcome })
}

impl Controller {
    fn poll_scheduler(&mut self) {
        let mut plan: Option<Plan> = None;
        while let Some(action) = self.scheduler.poll(now()) {
            match action {
                Action::Launch(job) => {
                    self.running.insert(job);
                    self.outbox.extend(self.waiting.remove(&job).map(ToAgent::Launch));
                }
                Action::Plan(latest) => plan = Some(latest),
            }
        }
        let census = self.scheduler.account().is_some() && self.running.len() > 1;
        let census = census.then_some(UsageSample::EVERY);
        if plan.is_some() || census != self.plans.usage_interval {
            self.plans.usage_interval = census;
            plan.into_iter().for_each(|plan| self.plans.plans = vec![plan]);
            self.outbox.retain(|order| !matches!(order, ToAgent::Plans(_)));
            self.outbox.push_front(ToAgent::Plans(self.plans.clone()));
        }
    }

    fn handle_fact(&mut self, fact: ToController) {
        match fact {
            ToController::Schedulable { job, schedulable } => {
                self.scheduler.handle(now(), Event::Schedulable(job, schedulable));
            }
            ToController::Described(job, description) => {
                self.scheduler.handle(now(), Event::Described(job, description));
            }
            ToController::UsageSample(census) => self.scheduler.observe(now(), &census),
            ToController::Totals(totals) => self.outcome.totals = Some(totals),
            ToController::Ended(end) => {
                self.end(end.job);
                self.outcome.ended.insert(end.job, *end);
            }
            ToController::LaunchFailed { job, exit_code, reason } => {
                say(reason);
                self.end(job);
                self.outcome.failed.insert(job, exit_code);
            }
            ToController::Warning(text) => say(text),
            // These are for a cluster.
            ToController::JobInventory(_)
            | ToController::Prepared(..)
            | ToController::Refused(..)
            | ToController::Begun(_)
            | ToController::Heartbeat(_) => {}
        }
    }

    fn end(&mut self, job: JobId) {
        self.running.remove(&job);
        self.scheduler.handle(now(), Event::Ended(job));
    }

    fn handle_interrupt(&mut self, interrupt: Interrupt) {
        let running = self.running.iter().copied();
        match interrupt {
            Interrupt::Heard(signal) => {
                self.outcome.interrupted_by = Some(signal);
                self.scheduler.handle(now(), Event::Drain);
            }
            Interrupt::Forward { signal, group_signalled_at } => {
                say(format_args!("{signal}: waiting up to {GRACE:?}; signal again to kill"));
                let signal = signal as i32;
                self.outbox.extend(running.map(|job| ToAgent::Signal {
                    job,
                    signal,
                    group_signalled_at,
                }));
            }
            Interrupt::Kill => {
                say("killing what still runs");
                self.outbox.extend(running.map(ToAgent::Kill));
            }
        }
    }
}

//! The controller for one machine: it connects a [`LocalQueue`] to an agent in this process.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result};
use lockstep_agent::{LocalAgent, LocalEvent, LocalOrder, SpawnRequest};
use lockstep_model::{JobId, JobResult, Plan, Plans, SharingEvent, SharingTotals};
use lockstep_sched::{AdaptiveStats, LocalQueue, QueueAction, QueueEvent};
use lockstep_sys::clock::now;
use lockstep_text::terminal::say;
use nix::sys::signal::Signal;

use super::interrupt::{GRACE, Interrupt, Interrupts};

/// How the jobs ended. A job that an interruption kept from starting is in neither map.
#[derive(Default)]
pub struct BatchOutcome {
    pub ended: BTreeMap<JobId, JobResult>,
    /// The exit codes of the jobs that could not start.
    pub failed: BTreeMap<JobId, u8>,
    pub interrupted_by: Option<Signal>,
    pub stats: Option<AdaptiveStats>,
    pub totals: Option<SharingTotals>,
}

impl BatchOutcome {
    /// The exit code that a shell would report for a job.
    pub fn exit_code(&self, job: JobId) -> u8 {
        let ended = self.ended.get(&job).and_then(|end| end.exit).map(|exit| exit.code());
        let skipped = self.interrupted_by.map(|signal| 128 | signal as u8);
        ended.or(self.failed.get(&job).copied()).or(skipped).unwrap_or_default()
    }
}

struct LocalController {
    queue: LocalQueue,
    waiting: BTreeMap<JobId, SpawnRequest>,
    /// The plans that were last sent to the agent.
    plans: Plans,
    outbox: VecDeque<LocalOrder>,
    outcome: BatchOutcome,
}

/// Runs until every job has ended.
pub async fn control(
    queue: LocalQueue,
    launches: Vec<SpawnRequest>,
    agent: &mut LocalAgent,
    interrupts: &mut Interrupts,
) -> Result<BatchOutcome> {
    const AGENT_LOST: &str = "the agent has failed; the jobs run on, unobserved";
    let mut controller = LocalController {
        queue,
        waiting: launches.into_iter().map(|launch| (launch.job, launch)).collect(),
        plans: Plans::default(),
        outbox: VecDeque::new(),
        outcome: BatchOutcome::default(),
    };
    while !controller.queue.is_done() {
        controller.poll_queue();
        let pause = controller.queue.deadline().map(|deadline| deadline.since(now()));
        tokio::select! {
            biased;
            interrupt = interrupts.next() => controller.handle_interrupt(interrupt),
            room = agent.orders.reserve(), if !controller.outbox.is_empty() => {
                let room = room.ok().context(AGENT_LOST)?;
                if let Some(order) = controller.outbox.pop_front() {
                    room.send(order);
                }
            }
            event = agent.events.recv() => controller.handle_event(event.context(AGENT_LOST)?),
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
    Ok(BatchOutcome { stats: controller.queue.stats().cloned(), ..controller.outcome })
}

impl LocalController {
    fn poll_queue(&mut self) {
        let mut plan: Option<Plan> = None;
        while let Some(action) = self.queue.poll(now()) {
            match action {
                QueueAction::Launch(job) => {
                    self.outbox.extend(self.waiting.remove(&job).map(LocalOrder::Spawn));
                }
                QueueAction::Plan(latest) => plan = Some(latest),
            }
        }
        let usage_interval = self.queue.usage_interval();
        if plan.is_some() || usage_interval != self.plans.usage_interval {
            self.plans.usage_interval = usage_interval;
            if let Some(plan) = plan {
                self.plans.plans = vec![plan];
            }
            // Only the newest plans matter, and they must not wait behind other orders.
            self.outbox.retain(|order| !matches!(order, LocalOrder::Plans(_)));
            self.outbox.push_front(LocalOrder::Plans(self.plans.clone()));
        }
    }

    fn handle_event(&mut self, event: LocalEvent) {
        match event {
            LocalEvent::Sharing(SharingEvent::Schedulable { job, schedulable }) => {
                self.queue.handle(now(), QueueEvent::Schedulable(job, schedulable));
            }
            LocalEvent::Sharing(SharingEvent::Described(job, description)) => {
                self.queue.handle(now(), QueueEvent::Described(job, description));
            }
            LocalEvent::Sharing(SharingEvent::Usage(sample)) => self.queue.observe(now(), &sample),
            LocalEvent::Sharing(SharingEvent::Warning(text)) => say(text),
            LocalEvent::Totals(totals) => self.outcome.totals = Some(totals),
            LocalEvent::Ended(result) => {
                self.queue.handle(now(), QueueEvent::Ended(result.job));
                self.outcome.ended.insert(result.job, *result);
            }
            LocalEvent::SpawnFailed(job, error) => {
                say(error.reason);
                self.queue.handle(now(), QueueEvent::Ended(job));
                self.outcome.failed.insert(job, error.exit_code);
            }
        }
    }

    fn handle_interrupt(&mut self, interrupt: Interrupt) {
        match interrupt {
            Interrupt::Received(signal) => {
                self.outcome.interrupted_by = Some(signal);
                self.queue.handle(now(), QueueEvent::Drain);
            }
            Interrupt::Forward { signal, group_signalled_at } => {
                say(format_args!("{signal}: waiting up to {GRACE:?}; signal again to kill"));
                let signal = signal as i32;
                self.outbox.extend(self.queue.running().map(|job| LocalOrder::Signal {
                    job,
                    signal,
                    group_signalled_at,
                }));
            }
            Interrupt::Kill => {
                say("killing what still runs");
                self.outbox.extend(self.queue.running().map(LocalOrder::Kill));
            }
        }
    }
}

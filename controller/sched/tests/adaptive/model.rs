//! Simulated jobs on two cores, and a simulated agent that carries out each plan in 5 ms steps.

use std::time::Duration;

use lockstep_model::{Description, JobId, JobUsage, Plan, Time, UsageSample};
use lockstep_sched::{AdaptiveStats, LocalQueue, Policy, QueueAction, QueueEvent};

const STEP: Duration = Duration::from_millis(5);

/// What a job of two ranks does.
#[derive(Clone, Copy, Debug)]
pub struct Behaviour {
    /// The fraction of a step in which each rank works. It waits in MPI for the rest.
    pub work: [f64; 2],
    pub step_s: f64,
    /// The factor on the job's speed while it shares the cores.
    pub tolerance: f64,
}

impl Behaviour {
    pub const ASLEEP: Self = Self { work: [0.0; 2], step_s: 1.0, tolerance: 1.0 };
    /// Calls MPI too often to be probed.
    pub const HOT: Self = Self { work: [0.95; 2], step_s: 50e-6, tolerance: 0.3 };
    /// Tightly coupled, in a way that only a trial reveals.
    pub const FRAGILE: Self = Self { work: [0.8; 2], step_s: 300e-6, tolerance: 0.3 };

    pub fn skewed(heavy: usize, step_s: f64) -> Self {
        let mut work = [0.2; 2];
        work[heavy % 2] = 1.0;
        Self { work, step_s, tolerance: 0.97 }
    }

    fn is_asleep(self) -> bool {
        self.work == [0.0; 2]
    }
}

pub struct ModelJob {
    pub behaviour: Behaviour,
    /// The seconds that the job's work so far would take alone.
    pub progress_s: f64,
    pub longest_freeze: Duration,
    frozen_for: Duration,
    steps: f64,
    pub activity: JobUsage,
    interactive: bool,
}

pub struct Simulation {
    pub jobs: Vec<ModelJob>,
    queue: LocalQueue,
    now: Time,
    plan: Plan,
    sample_at: Time,
}

impl Simulation {
    pub fn new(behaviours: &[Behaviour]) -> Self {
        let ids = (0..behaviours.len() as u64).map(JobId);
        let job = |&behaviour| ModelJob {
            behaviour,
            progress_s: 0.0,
            longest_freeze: Duration::ZERO,
            frozen_for: Duration::ZERO,
            steps: 0.0,
            activity: JobUsage { ranks: 2, calls_per_step: 2, exact: true, ..JobUsage::default() },
            interactive: false,
        };
        let queue =
            LocalQueue::new(Policy::Adaptive, Duration::from_millis(100), ids.clone()).unwrap();
        let (now, plan, sample_at) = Default::default();
        let jobs = behaviours.iter().map(job).collect();
        let mut simulation = Self { jobs, queue, now, plan, sample_at };
        simulation.poll();
        for job in ids {
            simulation.tell(QueueEvent::Schedulable(job, true));
        }
        simulation
    }

    pub fn make_interactive(&mut self, job: usize) {
        self.jobs[job].interactive = true;
        let description = Description { interactive: Some(true), stop_with: None };
        self.tell(QueueEvent::Described(JobId(job as u64), description));
    }

    pub fn tell(&mut self, event: QueueEvent) {
        self.queue.handle(self.now, event);
        self.poll();
    }

    pub fn stats(&self) -> &AdaptiveStats {
        self.queue.stats().unwrap()
    }

    /// Advances the clock by `ms`, and returns each job's speed over that time.
    pub fn run(&mut self, ms: u32) -> Vec<f64> {
        let before: Vec<f64> = self.jobs.iter().map(|job| job.progress_s).collect();
        let (began, end) = (self.now, self.now + Duration::from_millis(ms.into()));
        while self.now < end {
            if self.now >= self.sample_at {
                self.sample_usage();
            }
            self.poll();
            self.step();
        }
        let elapsed_s = self.now.since(began).as_secs_f64();
        let speed = |(job, before): (&ModelJob, f64)| (job.progress_s - before) / elapsed_s;
        self.jobs.iter().zip(before).map(speed).collect()
    }

    fn poll(&mut self) {
        while let Some(action) = self.queue.poll(self.now) {
            if let QueueAction::Plan(plan) = action {
                if plan.slots != self.plan.slots {
                    self.sample_at = self.now;
                }
                self.plan = plan;
            }
        }
    }

    fn sample_usage(&mut self) {
        let is_urgent = self.jobs.iter().any(|job| job.interactive);
        self.sample_at = self.now + Duration::from_millis(if is_urgent { 25 } else { 100 });
        let jobs = (0..).map(JobId).zip(self.jobs.iter().map(|job| job.activity)).collect();
        self.queue.observe(self.now, &UsageSample { at: self.now, cores: 2, memory: None, jobs });
    }

    fn step(&mut self) {
        let turn = self.plan.turn_at(self.now).filter(|_| self.now < self.plan.expires);
        let slot = turn.map(|turn| &self.plan.slots[turn.slot]);
        let runs = |id| slot.is_none_or(|slot| slot.jobs.contains(&id) || !self.plan.names(id));
        let parking = slot.is_some_and(|slot| slot.parking);
        let busy: Vec<Behaviour> = ((0..).map(JobId).zip(&self.jobs))
            .filter(|(id, job)| runs(*id) && !job.behaviour.is_asleep())
            .map(|(_, job)| job.behaviour)
            .collect();
        // A rank that is not parked spins, and so loads its core as if it worked.
        let load = |core: usize| {
            busy.iter().map(|it| if parking { it.work[core] } else { 1.0 }).sum::<f64>()
        };
        let pace = 1.0 / load(0).max(load(1)).max(1.0);

        let dt = STEP.as_secs_f64();
        for (id, job) in (0..).map(JobId).zip(&mut self.jobs) {
            job.frozen_for = if runs(id) { Duration::ZERO } else { job.frozen_for + STEP };
            job.longest_freeze = job.longest_freeze.max(job.frozen_for);
            // A real job's running time is rounded, so it can fall slightly while the job is
            // frozen.
            job.activity.running_s += if runs(id) { dt } else { -1e-12 };
            if !runs(id) || job.behaviour.is_asleep() {
                continue;
            }
            let Behaviour { work, step_s, tolerance } = job.behaviour;
            let speed = if busy.len() > 1 { pace * tolerance } else { 1.0 };
            let (useful, waiting) = (work[0] + work[1], 2.0 - work[0] - work[1]);
            job.progress_s += speed * dt;
            job.steps += speed * dt / step_s;
            job.activity.calls = 2 * job.steps as u64;
            if 1.0 / step_s <= JobUsage::MAX_CALL_RATE {
                job.activity.steady_calls = job.activity.calls;
                job.activity.steady_s += waiting * dt;
            }
            job.activity.cpu_s += pace * dt * if parking { useful } else { 2.0 };
            job.activity.mpi_s += waiting * dt;
            job.activity.parked_s += if parking { waiting * dt } else { 0.0 };
        }
        self.now = self.now + STEP;
    }
}

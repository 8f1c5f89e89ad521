//! The time slicer's thread: it follows the plans, and freezes and thaws each job when that is due.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use lockstep_model::{JobId, Plans, SharingEvent, SharingTotals, Time};
use lockstep_observe::StageChange;
use lockstep_sys::clock::now;

use super::command_queue::CommandQueue;
use super::job::SlicedJob;
use super::messages::{SlicerCommand, SlicerEvent};
use super::parking::{ParkCounters, Parking, ParkingStyle};
use super::turns::{CurrentTurns, ParkingTurn};
use super::warning;
use crate::guardian::{GuardianHeartbeat, HEARTBEAT_TIMEOUT};

/// The time between heartbeats to the guardian. The time slicer never sleeps for longer, so grace
/// periods and pauses need no timers of their own.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);

/// How long the thread stays on one rank's CPUs while jobs share them as equals.
const MOVE_INTERVAL: Duration = Duration::from_millis(20);

/// How long a job runs freely after a failed freeze or thaw.
const BACK_OFF: Duration = Duration::from_secs(10);

/// Sends commands to the time slicer, without blocking.
#[derive(Clone)]
pub(crate) struct SlicerHandle(Arc<CommandQueue<SlicerCommand>>);

impl SlicerHandle {
    pub(crate) fn send(&self, command: SlicerCommand) {
        self.0.post(command);
    }
}

/// The running time slicer. Dropping it thaws everything.
pub(crate) struct TimeSlicerThread {
    pub(crate) commands: SlicerHandle,
    thread: Option<JoinHandle<()>>,
}

impl TimeSlicerThread {
    /// Starts the thread. `report` runs on that real-time thread and must not block.
    pub(crate) fn start(
        heartbeat: GuardianHeartbeat,
        style: ParkingStyle,
        report: impl Fn(SlicerEvent) + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Arc::new(CommandQueue::new()?);
        let commands = SlicerHandle(Arc::clone(&queue));
        let thread = std::thread::Builder::new().name("time-slicer".into()).spawn(move || {
            lockstep_sys::priority::become_punctual();
            let slicer = TimeSlicer {
                report: Box::new(report),
                jobs: BTreeMap::new(),
                plans: Plans::default(),
                heartbeat,
                style,
                own_cpus: Default::default(),
                counters: ParkCounters::default(),
                switches: SharingTotals::default(),
                next_switch: None,
                last_heartbeat: now(),
                paused_until: Time::default(),
                is_guarded: true,
            };
            slicer.run(&queue);
        })?;
        Ok(Self { commands, thread: Some(thread) })
    }
}

impl Drop for TimeSlicerThread {
    fn drop(&mut self) {
        self.commands.send(SlicerCommand::Stop);
        if let Some(thread) = self.thread.take() {
            // If the thread panicked, the panic has been printed and unwinding has thawed every job.
            let _ = thread.join();
        }
    }
}

struct TimeSlicer {
    report: Box<dyn Fn(SlicerEvent)>,
    jobs: BTreeMap<JobId, SlicedJob>,
    plans: Plans,
    heartbeat: GuardianHeartbeat,
    style: ParkingStyle,
    /// The CPUs of the parked rank that this thread has moved to, and when.
    own_cpus: (Vec<usize>, Time),
    counters: ParkCounters,
    switches: SharingTotals,
    /// When the next switch is due by the plans.
    next_switch: Option<Time>,
    /// The time just before the last heartbeat was sent.
    last_heartbeat: Time,
    /// Nothing is frozen before this time.
    paused_until: Time,
    /// Whether the last heartbeat reached a guardian.
    is_guarded: bool,
}

impl TimeSlicer {
    fn run(mut self, queue: &CommandQueue<SlicerCommand>) {
        let mut wake_at = now();
        loop {
            let parking = || self.jobs.values().filter_map(|job| job.parking.as_ref());
            let commands =
                queue.collect(wake_at.since(now()), parking().flat_map(Parking::wakeup_fds));
            for parking in parking() {
                parking.clear_wakeups();
            }
            self.send_heartbeat();
            let now = now();
            for command in commands {
                if !self.handle(now, command) {
                    return;
                }
            }
            let next_switch = self.switch(now);
            self.choose_cpus(now);
            let checks = self.jobs.values().filter_map(SlicedJob::deadline);
            wake_at =
                checks.chain(next_switch).fold(self.last_heartbeat + HEARTBEAT_INTERVAL, Time::min);
        }
    }

    /// The kernel leaves a real-time thread where it is, so it would take all its time from one rank,
    /// and with that from the rank's job. While jobs lend, the thread keeps to a parked rank's CPUs.
    /// Jobs that share as equals take turns at having it.
    fn choose_cpus(&mut self, now: Time) {
        let (own, moved_at) = &mut self.own_cpus;
        let mut free = self.jobs.values().flat_map(|job| &job.parking).flat_map(Parking::free_cpus);
        let is_due = match self.style.is_lending {
            true => !free.clone().any(|cpus| cpus == own),
            false => now >= *moved_at + MOVE_INTERVAL,
        };
        if is_due && let Some(cpus) = free.find(|&cpus| cpus != own) {
            (*own, *moved_at) = (cpus.clone(), now);
            // This fails if the agent has cores of its own, which is better still.
            let _ = lockstep_sys::affinity::set(0, own);
        }
    }

    /// Carries out one command. Returns `false` if the thread should stop.
    fn handle(&mut self, now: Time, command: SlicerCommand) -> bool {
        match command {
            SlicerCommand::Admit(job) => {
                self.jobs.entry(job).or_default();
            }
            SlicerCommand::Describe(job, what) => self.with(job, |job| job.description = what),
            SlicerCommand::StageChanged(StageChange { job, pid, stage }) => {
                self.with(job, |j| j.record(now, pid, stage))
            }
            SlicerCommand::AddLeaf(job, unit, leaf) => self.with(job, |job| job.add(unit, leaf)),
            SlicerCommand::RemoveLeaf(job, unit) => {
                self.with(job, |job| job.remove(unit));
                (self.report)(SlicerEvent::LeafRemoved(job, unit));
            }
            SlicerCommand::Plans(plans) => {
                for (id, job) in &mut self.jobs {
                    job.is_spread = plans.spread.contains(id);
                }
                self.plans = plans;
            }
            SlicerCommand::Warned(job) => {
                let grace_ends = now + warning::grace(&self.plans);
                self.with(job, |job| job.warning.was_given(grace_ends));
            }
            SlicerCommand::FrozenTimes => {
                let frozen = self.jobs.iter().map(|(&id, job)| (id, job.frozen_by(now)));
                (self.report)(SlicerEvent::FrozenTimes(now, frozen.collect()));
            }
            SlicerCommand::Totals => self.report_totals(),
            SlicerCommand::Release(job) => self.with(job, SlicedJob::release),
            SlicerCommand::Retire(job) => {
                let frozen = self.jobs.remove(&job).map(|job| job.finish(now));
                self.report_totals();
                (self.report)(SlicerEvent::Retired(job, frozen.unwrap_or_default()));
            }
            SlicerCommand::Stop => return false,
        }
        true
    }

    fn report_totals(&self) {
        (self.report)(SlicerEvent::Totals(SharingTotals {
            parks: self.counters.parks,
            missed_deadlines: self.counters.missed_deadlines,
            ..self.switches.clone()
        }));
    }

    /// Requests a warning, one grace period before its freeze, for each job that asks for one.
    /// Returns when to check again.
    fn give_warnings(&mut self, now: Time) -> Option<Time> {
        if !self.jobs.values().any(SlicedJob::needs_warning) {
            return None;
        }
        let grace = warning::grace(&self.plans);
        let has_claim = |id| self.jobs.get(&id).is_some_and(SlicedJob::has_claim);
        let [current, coming] =
            [now, now + grace].map(|at| CurrentTurns::of(&self.plans, at, has_claim));
        let mut check_at = coming.until().map(|until| Time(until.0.saturating_sub(grace)));
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.needs_warning()) {
            let may_freeze = job.is_schedulable() && now >= self.paused_until;
            let [waits, soon] = [&current, &coming].map(|it| may_freeze && it.must_wait(id));
            if job.warning.update(now, waits, soon) {
                (self.report)(SlicerEvent::WarningDue(id));
            }
            check_at = check_at.into_iter().chain(job.warning.deadline(now)).min();
        }
        check_at
    }

    fn with(&mut self, job: JobId, change: impl FnOnce(&mut SlicedJob)) {
        if let Some(job) = self.jobs.get_mut(&job) {
            change(job);
        }
    }

    /// Freezes, thaws and parks every job as the plans ask. Returns when that next changes.
    fn switch(&mut self, now: Time) -> Option<Time> {
        let mut failures = Vec::new();
        let mut note = |id: JobId, result: io::Result<()>| {
            failures.extend(result.err().map(|cause| (id, cause)));
        };
        for (&id, job) in &mut self.jobs {
            let was_schedulable = job.is_schedulable();
            note(id, job.review(now));
            let schedulable = job.is_schedulable();
            if schedulable != was_schedulable {
                (self.report)(SlicerEvent::Sharing(SharingEvent::Schedulable {
                    job: id,
                    schedulable,
                }));
            }
        }

        let next_warning = self.give_warnings(now);
        let has_claim = |id| self.jobs.get(&id).is_some_and(SlicedJob::has_claim);
        let turns = CurrentTurns::of(&self.plans, now, has_claim);
        let mut switched = false;
        let waits = |id| now >= self.paused_until && turns.must_wait(id);
        // Freeze first, so that the incoming ranks wake on free cores.
        for (&id, job) in self.jobs.iter_mut().filter(|(id, job)| waits(**id) && job.is_warned()) {
            switched |= job.is_schedulable() && !job.is_frozen();
            note(id, job.freeze(now));
        }
        for (&id, job) in self.jobs.iter_mut().filter(|(id, _)| !waits(**id)) {
            switched |= job.is_frozen();
            note(id, job.thaw(now));
        }
        let due =
            std::mem::replace(&mut self.next_switch, turns.until()).map_or(now, |at| at.min(now));
        if switched {
            self.switches.add_switch(lockstep_sys::clock::now().since(due));
        }
        for (&id, job) in &mut self.jobs {
            let turn = if now >= self.paused_until { turns.parks(id) } else { ParkingTurn::Never };
            let budget_before = job.parking_budget();
            note(id, job.park(now, turn, self.style, &mut self.counters));
            if job.parking_budget() != budget_before {
                (self.report)(SlicerEvent::MonitorsChanged);
            }
            note(id, job.confirm(now));
        }

        let until = turns.until().into_iter().chain(next_warning).min();
        for (id, cause) in failures {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.eligibility.exempt(now + BACK_OFF);
            // If the thaw fails too, each later pass tries it again.
            let _ = job.thaw(now).and(job.stop_parking());
            if !std::mem::replace(&mut job.has_failed, true) {
                self.warn(format!("job {id} cannot be frozen and runs freely for now: {cause}"));
            }
        }
        until
    }

    /// Sends the heartbeat if it is due. If it is so late that the guardian has thawed the jobs,
    /// updates their state to match.
    fn send_heartbeat(&mut self) {
        let before = now();
        if before < self.last_heartbeat + HEARTBEAT_INTERVAL {
            return;
        }
        let guarded = self.heartbeat.send();
        // Measure from before the last heartbeat to after this one, so as never to underestimate
        // the gap that the guardian saw.
        let (after, thawed_at) = (now(), self.last_heartbeat + HEARTBEAT_TIMEOUT);
        self.last_heartbeat = before;
        if after >= thawed_at {
            for job in self.jobs.values_mut() {
                // A leaf whose thaw fails stays marked as frozen, so `switch` retries it and
                // reports the error.
                let _ = job.was_thawed(thawed_at, after);
            }
            // The guardian may still be thawing, which would undo a new freeze.
            self.paused_until = after + HEARTBEAT_INTERVAL;
        }
        if !guarded {
            self.paused_until = after + HEARTBEAT_TIMEOUT;
        }
        if std::mem::replace(&mut self.is_guarded, guarded) && !guarded {
            self.warn("the guardian process is not running, so no job is frozen until it has been restarted".into());
        }
        if self.heartbeat.has_new_guardian() {
            self.warn("the guardian died, and has been replaced".into());
        }
    }

    fn warn(&self, text: String) {
        (self.report)(SlicerEvent::Sharing(SharingEvent::Warning(text)));
    }
}

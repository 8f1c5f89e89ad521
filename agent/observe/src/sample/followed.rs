//! Keeps one thread's time: the scheduler's statistics, its samples, and where it is found asleep.

use lockstep_model::TimePart;
use lockstep_sys::cgroup::FreezerState;
use lockstep_sys::remote::{self, BlockedThread, thread_sleeps, thread_state, thread_ticks};
use lockstep_sys::schedstat::{Schedstat, SchedstatFile};

use super::placer::{LiveMemory, Placed, Placer, StackFindings};
use super::poll_bias::{MissedWaits, RequestedSamples};
use super::ring::with_sleeping_stack;
use super::sleeper::{is_stopped, sleep_part};
use crate::reading::{
    Activity, PlaceWeights, SampleReading, StackPlace, ThreadUsage, place_pending,
};

/// The scheduler's statistics lag by up to one tick, which looks like a sleep of this length.
const TICK_NS: u64 = 5_000_000;
/// A thread that has been found in one kind of sleep this often, and in no other, is no longer
/// polled between readings.
const SETTLED_SLEEPS: u32 = 40;

pub(super) fn live_memory(pid: u32) -> impl LiveMemory {
    move |address| {
        let mut word = [0; 8];
        (remote::read(pid, address, &mut word) == word.len()).then(|| u64::from_ne_bytes(word))
    }
}

/// Where a thread was found asleep.
#[derive(Clone, Copy)]
pub(super) struct Sleep {
    pub placed: Placed,
    pub findings: StackFindings,
    /// How often the thread had been given a CPU. While that stays the same, so does the sleep.
    dispatches: Option<u64>,
}

pub(super) struct FollowedThread {
    pid: u32,
    tid: u32,
    schedstat: SchedstatFile,
    /// The thread's total time on a CPU and in the run queue, as far as it has been reported.
    reported_ns: [u64; 2],
    /// How often the thread has been given a CPU: in all, and as far as it has been reported.
    dispatches: [u64; 2],
    /// The thread's clock ticks in user mode and in the kernel, when they were last read.
    ticks: Option<[u64; 2]>,
    /// How often the thread had gone to sleep, when that was last read.
    sleep_count: Option<u64>,
    /// Whether the thread is in every reading. Helper threads that only sleep are not.
    pub is_active: bool,
    /// Whether the thread is the main one, or is known to have called MPI.
    pub calls_mpi: bool,
    /// The samples since the previous reading, for the MPI time and for the core time.
    pub new: SampleReading,
    pub usage: ThreadUsage,
    pub requested: RequestedSamples,
    pub missed_waits: MissedWaits,
    /// The sleeps that have been found since the previous reading.
    new_sleeps: Vec<Sleep>,
    /// The latest profiles of the running and of the sleeping thread.
    runs: PlaceWeights,
    sleeps: PlaceWeights,
    pub last_place: StackPlace,
    /// The [digest](Placer::call_digest) of the call in which the latest sample was.
    pub last_call: Option<u64>,
    pub last_sleep: Option<Sleep>,
    last_disk_wait: Option<Sleep>,
    /// The only kind of sleep so far, and how often it was found. `None` once there is a second.
    only_sleep: Option<(TimePart, u32)>,
}

impl FollowedThread {
    /// A thread whose time counts from its own start.
    pub fn new(pid: u32, tid: u32) -> Self {
        Self {
            pid,
            tid,
            schedstat: SchedstatFile::open(pid, tid),
            reported_ns: [0; 2],
            dispatches: [0; 2],
            ticks: None,
            requested: RequestedSamples::default(),
            missed_waits: MissedWaits::default(),
            sleep_count: None,
            is_active: false,
            calls_mpi: false,
            new: SampleReading::default(),
            usage: ThreadUsage::default(),
            new_sleeps: Vec::new(),
            runs: PlaceWeights::new(),
            sleeps: PlaceWeights::new(),
            last_place: StackPlace::Unknown,
            last_call: None,
            last_sleep: None,
            last_disk_wait: None,
            only_sleep: Some((TimePart::Unknown, 0)),
        }
    }

    /// The time on a CPU and in the run queue that has not been reported, if the kernel counts them.
    pub fn unreported_ns(&mut self) -> Option<[u64; 2]> {
        let Schedstat { running_ns, queued_ns, dispatches } = self.schedstat.read()?;
        let [ran, queued] = self.reported_ns;
        self.dispatches[0] = dispatches;
        Some([running_ns.saturating_sub(ran), queued_ns.saturating_sub(queued)])
    }

    /// Like [`unreported_ns`](Self::unreported_ns), and counts the time as reported.
    pub fn take_awake_ns(&mut self) -> Option<[u64; 2]> {
        let new = self.unreported_ns()?;
        self.reported_ns = [0, 1].map(|nth| self.reported_ns[nth] + new[nth]);
        Some(new)
    }

    /// How often the thread was given a CPU, from the last call to the last reading of its time.
    pub fn take_dispatches(&mut self) -> u64 {
        let [all, reported] = self.dispatches;
        self.dispatches[1] = all;
        all.saturating_sub(reported)
    }

    /// Makes samples that were requested stand for the time that they could have fallen in.
    pub fn weigh_requested(&mut self, usage: &mut ThreadUsage) {
        let mut user_share = || {
            let now = thread_ticks(self.pid, self.tid)?;
            let before = self.ticks.replace(now).unwrap_or_default();
            let [user, kernel] = [0, 1].map(|nth| now[nth].saturating_sub(before[nth]) as f64);
            (user + kernel > 0.0).then(|| user / (user + kernel))
        };
        let user_ns = (usage.running_ns as f64 * user_share().unwrap_or(1.0)) as u64;
        usage.running = self.requested.divide([user_ns, usage.running_ns - user_ns]);
    }

    /// Whether it takes more than one look at each reading to divide the thread's sleep. Time that a
    /// hypervisor has stolen looks like sleep, so a thread that spins in MPI must have slept for sure.
    pub fn needs_polling(&mut self) -> bool {
        let is_unsettled = self.only_sleep.is_none_or(|(_, count)| count < SETTLED_SLEEPS);
        is_unsettled && (self.has_new_sleeps() || !self.calls_mpi || self.has_slept())
    }

    /// Whether the thread has gone to sleep since the last call.
    pub fn has_slept(&mut self) -> bool {
        let count = thread_sleeps(self.pid, self.tid);
        std::mem::replace(&mut self.sleep_count, count) != count
    }

    /// `None` if the thread is not asleep now.
    pub fn find_sleep(&mut self, placer: &mut Placer, freezers: &[FreezerState]) -> Option<Sleep> {
        let (pid, tid) = (self.pid, self.tid);
        let dispatches = self.schedstat.read().map(|it| it.dispatches);
        let goes_on = |it: &Sleep| dispatches.is_some() && it.dispatches == dispatches;
        if let Some(mut sleep) = self.last_sleep.filter(goes_on) {
            // Only a sleep that lasts is worth the question whether the thread has been stopped.
            if self.new_sleeps.is_empty() && is_stopped(pid, tid, freezers) {
                sleep.findings.activity = Some(Activity::of(TimePart::Stopped));
                self.last_sleep = Some(sleep);
            }
            return Some(sleep);
        }
        // A wait for a fast disk can end while the kernel looks up the system call.
        let was_on_disk = self.last_disk_wait.is_some() && thread_state(pid, tid) == Some(b'D');
        let Some(blocked) = BlockedThread::of(pid, tid) else {
            return self.last_disk_wait.filter(|_| was_on_disk);
        };
        let part = sleep_part(pid, tid, &blocked, freezers);
        let (placed, findings) = with_sleeping_stack(pid, &blocked, |copy| {
            let placed = placer.place_asleep(copy, live_memory(pid));
            (placed, placer.describe_or_hold(copy, placed.0, Some(part)))
        });
        // A stack that waits for a newer map of the code must be read again.
        let dispatches = dispatches.filter(|_| !matches!(placed.0, StackPlace::Pending(_)));
        self.last_sleep = Some(Sleep { placed, findings, dispatches });
        if part == TimePart::Io {
            self.last_disk_wait = self.last_sleep;
        }
        self.last_sleep
    }

    /// Counts a sleep that is part of the rank's run.
    pub fn add_sleep(&mut self, sleep: Sleep) {
        self.new_sleeps.push(sleep);
        self.last_place = sleep.placed.0;
        let part = sleep.findings.activity.filter(|it| it.held.is_none()).map(|it| it.part);
        let part = part.filter(|&it| it != TimePart::Stopped);
        self.only_sleep = match (self.only_sleep, part) {
            (Some((only, count)), Some(part)) => {
                (count == 0 || only == part).then_some((part, count.saturating_add(1)))
            }
            (only, _) => only,
        };
    }

    pub fn has_new_sleeps(&self) -> bool {
        !self.new_sleeps.is_empty()
    }

    /// The time asleep among `elapsed_ns`, unless it is too short to tell from the statistics' lag.
    pub fn asleep_ns(&self, elapsed_ns: u64, awake: Option<[u64; 2]>) -> Option<u64> {
        // Without the scheduler's statistics, a thread that has caused no sample may be asleep.
        let silent_ns = if self.new.profile.is_empty() { 0 } else { elapsed_ns };
        let asleep_ns =
            elapsed_ns.saturating_sub(awake.map_or(silent_ns, |[ran, queued]| ran + queued));
        (asleep_ns > TICK_NS.max(elapsed_ns / 32)).then_some(asleep_ns)
    }

    /// The thread's part of the core time. `awake` is `None` if it has exited.
    pub fn take_usage(&mut self, elapsed_ns: u64, awake: Option<[u64; 2]>) -> ThreadUsage {
        let usage = std::mem::take(&mut self.usage);
        let sampled_ns = usage.running.iter().map(|(_, time_ns)| time_ns).sum();
        let [running_ns, queued_ns] = awake.unwrap_or([elapsed_ns.min(sampled_ns), 0]);
        let mut asleep = self.new_sleeps.iter().filter_map(|it| it.findings.activity).collect();
        let asleep_ns = elapsed_ns.saturating_sub(running_ns + queued_ns);
        self.missed_waits.add_to(&mut asleep, asleep_ns as f64 / elapsed_ns.max(1) as f64);
        ThreadUsage { tid: self.tid, elapsed_ns, running_ns, queued_ns, asleep, ..usage }
    }

    /// The thread's samples, with the time that they do not show: asleep, and running unless that
    /// `is_covered`. Also returns the sleeps, each with the time that it stands for.
    pub fn take_samples(
        &mut self,
        elapsed_ns: u64,
        awake: Option<[u64; 2]>,
        is_covered: bool,
    ) -> (SampleReading, Vec<(Sleep, u64)>) {
        let asleep_ns = self.asleep_ns(elapsed_ns, awake).unwrap_or(0);
        let (mut new, sleeps) =
            (std::mem::take(&mut self.new), std::mem::take(&mut self.new_sleeps));
        if !is_covered {
            let running_ns = awake.map_or(elapsed_ns, |[running_ns, _]| running_ns);
            let unsampled_ns = running_ns as f64 - new.profile.values().sum::<f64>();
            *new.profile.entry(StackPlace::Unknown).or_default() += unsampled_ns.max(1.0);
        }
        if !new.profile.is_empty() {
            self.runs.clone_from(&new.profile);
        }
        if asleep_ns == 0 {
            return (new, Vec::new());
        }
        let each_ns = asleep_ns / sleeps.len().max(1) as u64;
        if !sleeps.is_empty() {
            self.sleeps.clear();
        }
        for &Sleep { placed: (place, caller), .. } in &sleeps {
            *self.sleeps.entry(place).or_default() += 1.0;
            new.callers.extend(caller.map(|caller| (caller, each_ns)));
        }
        // Time that a hypervisor has stolen looks like sleep too. So until the thread is first
        // found asleep, such time goes the way of its samples.
        if !self.sleeps.is_empty() {
            new.profile.clear();
            spread(&mut new.profile, &self.runs, elapsed_ns - asleep_ns);
            spread(&mut new.profile, &self.sleeps, asleep_ns);
        }
        (new, sleeps.into_iter().map(|sleep| (sleep, each_ns)).collect())
    }

    /// The pending samples with this number have been found to be in `place`.
    pub fn place_pending(&mut self, number: u32, place: StackPlace) {
        place_pending(&mut self.runs, number, place);
        place_pending(&mut self.sleeps, number, place);
        if self.last_place == StackPlace::Pending(number) {
            self.last_place = place;
        }
    }
}

/// Adds `weights` to `sums`, scaled so that they come to `total_ns`.
fn spread(sums: &mut PlaceWeights, weights: &PlaceWeights, total_ns: u64) {
    let sum: f64 = weights.values().sum();
    for (&place, weight) in weights {
        *sums.entry(place).or_default() += weight * total_ns as f64 / sum;
    }
}

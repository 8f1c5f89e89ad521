//! Samples the threads of one rank, and sums each thread's samples by place.

use std::collections::BTreeMap;
use std::{fs, io};

use lockstep_sys::clock::kernel_monotonic_ns;
use lockstep_sys::remote;
use lockstep_sys::schedstat::{Schedstat, SchedstatFile};

use super::code_map::CodeMap;
use super::findings::JobFindings;
use super::lifecycle::SampledLifecycle;
use super::placer::{Placed, Placer};
use super::thread::{SampleRing, sample_cost_ns, with_sleeping_stack};
use crate::reading::{PlaceWeights, SampleReading, SamplerReading, StackPlace, place_pending};

/// The most threads of one rank that are followed.
const MAX_THREADS: usize = 256;
/// How often the rank's threads are listed.
const LISTING_NS: u64 = 1_000_000_000;
/// A thread is sampled once it has run for this long between two listings. MPI's own helper threads
/// mostly sleep, and each ring is memory that the kernel cannot reclaim.
const BUSY_NS: u64 = 20_000_000;
/// The scheduler's statistics lag by up to one tick, which looks like a sleep of this length.
const TICK_NS: u64 = 5_000_000;

/// How often each thread is sampled and read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SampleRate {
    /// The CPU time between two samples.
    pub period_ns: u64,
    /// The most samples that come between two readings, at any period that may be set later.
    pub per_reading: usize,
}

struct SampledThread {
    /// `None` while the thread has been idle, or if the kernel has refused the event.
    ring: Option<SampleRing>,
    schedstat: SchedstatFile,
    /// The thread's total time on a CPU and in the run queue, at the previous reading.
    awake_ns: Option<[u64; 2]>,
    /// Whether the thread is the main one, or is known to have called MPI.
    calls_mpi: bool,
    /// The samples since the previous reading.
    new: SampleReading,
    /// The latest profile of the running thread.
    runs: PlaceWeights,
    /// Where the thread has been found asleep. Each new observation halves the weight of the older
    /// ones.
    sleeps: PlaceWeights,
    last_place: StackPlace,
}

pub(crate) struct Sampler {
    pid: u32,
    rate: SampleRate,
    cost_ns: u64,
    placer: Placer,
    threads: BTreeMap<u32, SampledThread>,
    listed_at: u64,
    pub lifecycle: SampledLifecycle,
    /// The rank's part of the next reading.
    next: SamplerReading,
    /// How many samples have been lost since the last call of `take_lost`.
    lost: u64,
}

impl Sampler {
    /// Starts sampling the main thread. Opening the machine's first perf event of this kind can
    /// block for tens of milliseconds.
    pub fn start(
        pid: u32,
        rate: SampleRate,
        findings: JobFindings,
        code: impl FnOnce() -> CodeMap,
    ) -> io::Result<Self> {
        let cost_ns = sample_cost_ns()?;
        // The ring fills while the files are read.
        let ring = Some(SampleRing::open(pid, rate.period_ns, rate.per_reading)?);
        let main = SampledThread { ring, calls_mpi: true, ..SampledThread::new(pid, pid) };
        Ok(Self {
            pid,
            rate,
            cost_ns,
            placer: Placer::new(code(), findings),
            threads: [(pid, main)].into(),
            listed_at: 0,
            lifecycle: SampledLifecycle::default(),
            next: SamplerReading::default(),
            lost: 0,
        })
    }

    /// Whether a thread has been found in code that was loaded after the map was made.
    pub fn has_stale_code(&self) -> bool {
        self.placer.is_stale
    }

    pub fn set_code(&mut self, code: CodeMap) {
        self.placer.set_code(code);
    }

    /// What one sample costs its thread.
    pub fn cost_ns(&self) -> u64 {
        self.cost_ns
    }

    pub fn rate(&self) -> SampleRate {
        self.rate
    }

    pub fn set_period(&mut self, period_ns: u64) {
        if std::mem::replace(&mut self.rate.period_ns, period_ns) != period_ns {
            for ring in self.threads.values().flat_map(|thread| &thread.ring) {
                ring.set_period(period_ns);
            }
        }
    }

    /// How many threads are being sampled.
    pub fn sampled_threads(&self) -> usize {
        self.threads.values().flat_map(|thread| &thread.ring).count()
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    /// Where the thread's latest sample was.
    pub fn last_place(&self, tid: u32) -> Option<StackPlace> {
        Some(self.threads.get(&tid)?.last_place)
    }

    /// Samples a thread that the probes have seen call MPI. Returns its id as the readings have it.
    pub fn follow(&mut self, tid: u32) -> u32 {
        // The probes report thread ids of the root PID namespace, which mean nothing if the
        // observer runs in a container. Take the main thread then, as the likeliest to call MPI.
        let exists = || fs::exists(format!("/proc/{}/task/{tid}", self.pid)).unwrap_or(false);
        if !self.threads.contains_key(&tid) && !exists() {
            return self.pid;
        }
        let thread = self.threads.entry(tid).or_insert_with(|| SampledThread::new(self.pid, tid));
        if !std::mem::replace(&mut thread.calls_mpi, true) {
            thread.open(tid, self.rate);
        }
        tid
    }

    /// Places the samples that have been taken, and follows the rank's [`lifecycle`](Self::lifecycle).
    pub fn collect(&mut self) {
        let now = kernel_monotonic_ns();
        let Self { placer, lifecycle, next, rate, .. } = self;
        for (&tid, thread) in &mut self.threads {
            let Some(ring) = &mut thread.ring else { continue };
            let mut count = 0_u64;
            self.lost += ring.drain(|sample| {
                count += 1;
                let instruction = sample.copy.registers.instruction;
                let is_stepping = placer.is_stepping(instruction);
                if is_stepping || sample.is_in_kernel && placer.is_in_function(instruction) {
                    next.trapped_ns += rate.period_ns;
                }
                if is_stepping {
                    return;
                }
                let (place, caller) = placer.place(sample.copy);
                thread.last_place = place;
                if lifecycle.add(tid, sample.time, place) {
                    thread.calls_mpi |= matches!(place, StackPlace::Call(_));
                    thread.new.callers.extend(caller.map(|caller| (caller, rate.period_ns)));
                    *thread.new.profile.entry(place).or_default() += rate.period_ns as f64;
                    thread.new.count += 1;
                }
            });
            next.cost_ns += count * self.cost_ns;
        }
        // `MPI_Init` mostly sleeps.
        if lifecycle.started_at.is_none()
            && let Some((place, _)) = place_sleeper(self.pid, self.pid, placer)
        {
            lifecycle.add(self.pid, now, place);
        }
        if lifecycle.started_at.is_some() && now.saturating_sub(self.listed_at) >= LISTING_NS {
            self.listed_at = now;
            self.list_threads();
        }
    }

    /// Where each thread has been since the previous reading, which was `elapsed_ns` of running time
    /// ago. Call [`collect`](Self::collect) first.
    pub fn read(&mut self, elapsed_ns: u64) -> SamplerReading {
        let mut reading = std::mem::take(&mut self.next);
        for (&tid, thread) in &mut self.threads {
            let new = std::mem::take(&mut thread.new);
            if thread.calls_mpi {
                let new = thread.fill_in(new, elapsed_ns, || {
                    let (place, caller) = place_sleeper(self.pid, tid, &mut self.placer)?;
                    self.lifecycle.add(tid, kernel_monotonic_ns(), place).then_some((place, caller))
                });
                reading.threads.insert(tid, new);
            }
        }
        reading.placed = self.placer.retry(live_memory(self.pid));
        for thread in self.threads.values_mut() {
            for &(number, place) in &reading.placed {
                place_pending(&mut thread.runs, number, place);
                place_pending(&mut thread.sleeps, number, place);
                if thread.last_place == StackPlace::Pending(number) {
                    thread.last_place = place;
                }
            }
        }
        reading
    }

    /// Forgets the threads that have exited, and starts to sample those that have become busy.
    fn list_threads(&mut self) {
        let Ok(entries) = fs::read_dir(format!("/proc/{}/task", self.pid)) else { return };
        let ids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let ids: Vec<u32> = ids.take(MAX_THREADS).collect();
        self.threads.retain(|tid, thread| ids.contains(tid) || thread.new.count > 0);
        for tid in ids {
            let thread =
                self.threads.entry(tid).or_insert_with(|| SampledThread::new(self.pid, tid));
            if thread.ring.is_none() && !thread.calls_mpi {
                let before = thread.awake_ns.map_or(0, |[running_ns, _]| running_ns);
                thread.newly_awake_ns();
                if thread.awake_ns.is_some_and(|[running_ns, _]| running_ns >= before + BUSY_NS) {
                    thread.open(tid, self.rate);
                }
            }
        }
    }
}

fn live_memory(pid: u32) -> impl FnMut(u64) -> Option<u64> {
    move |address| {
        let mut word = [0; 8];
        (remote::read(pid, address, &mut word) == word.len()).then(|| u64::from_ne_bytes(word))
    }
}

fn place_sleeper(pid: u32, tid: u32, placer: &mut Placer) -> Option<Placed> {
    with_sleeping_stack(pid, tid, |copy| placer.place_asleep(copy, live_memory(pid)))
}

/// Adds `weights` to `sums`, scaled so that they come to `total_ns`.
fn spread(sums: &mut PlaceWeights, weights: &PlaceWeights, total_ns: u64) {
    let sum: f64 = weights.values().sum();
    for (&place, weight) in weights {
        *sums.entry(place).or_default() += weight * total_ns as f64 / sum;
    }
}

impl SampledThread {
    fn new(pid: u32, tid: u32) -> Self {
        Self {
            ring: None,
            schedstat: SchedstatFile::open(pid, tid),
            awake_ns: None,
            calls_mpi: false,
            new: SampleReading::default(),
            runs: PlaceWeights::new(),
            sleeps: PlaceWeights::new(),
            last_place: StackPlace::Unknown,
        }
    }

    fn open(&mut self, tid: u32, rate: SampleRate) {
        if self.ring.is_none() {
            self.ring = SampleRing::open(tid, rate.period_ns, rate.per_reading).ok();
            self.awake_ns = None;
        }
    }

    /// The time on a CPU and in the run queue since the last call, if the kernel counts them.
    fn newly_awake_ns(&mut self) -> Option<[u64; 2]> {
        let Schedstat { running_ns, queued_ns, .. } = self.schedstat.read()?;
        let [ran, queued] = self.awake_ns.replace([running_ns, queued_ns])?;
        Some([running_ns.saturating_sub(ran), queued_ns.saturating_sub(queued)])
    }

    /// Adds the time that the samples do not show: asleep, and with no room for samples.
    fn fill_in(
        &mut self,
        mut new: SampleReading,
        elapsed_ns: u64,
        find_sleeper: impl FnOnce() -> Option<Placed>,
    ) -> SampleReading {
        let awake = self.newly_awake_ns();
        let [running_ns, queued_ns] = awake.unwrap_or([elapsed_ns, 0]);
        if self.ring.as_ref().is_none_or(|ring| new.count + 1 >= ring.capacity) {
            let unsampled_ns = running_ns as f64 - new.profile.values().sum::<f64>();
            *new.profile.entry(StackPlace::Unknown).or_default() += unsampled_ns.max(1.0);
        }
        if !new.profile.is_empty() {
            self.runs.clone_from(&new.profile);
        }
        // Without the scheduler's statistics, a thread that has caused no sample may be asleep.
        let is_silent = awake.is_none() && new.profile.is_empty();
        let asleep_ns =
            elapsed_ns.saturating_sub(if is_silent { 0 } else { running_ns + queued_ns });
        if asleep_ns <= TICK_NS.max(elapsed_ns / 32) {
            return new;
        }
        if let Some((place, caller)) = find_sleeper() {
            self.sleeps.retain(|_, weight| {
                *weight *= 0.5;
                *weight > 1e-3
            });
            *self.sleeps.entry(place).or_default() += 1.0;
            self.last_place = place;
            new.callers.extend(caller.map(|caller| (caller, asleep_ns)));
        }
        // Time that a hypervisor has stolen looks like sleep too. So until the thread is first
        // found asleep, such time goes the way of its samples.
        if !self.sleeps.is_empty() {
            new.profile.clear();
            spread(&mut new.profile, &self.runs, elapsed_ns - asleep_ns);
            spread(&mut new.profile, &self.sleeps, asleep_ns);
        }
        new
    }
}

//! Samples the threads of one rank, on the CPU and off it.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, io};

use lockstep_model::TimePart;
use lockstep_sys::cgroup::{FreezerState, MemoryLimit};
use lockstep_sys::clock::kernel_monotonic_ns;
use lockstep_sys::process::cpu_time;
use lockstep_sys::{affinity, os};

use super::code_map::CodeMap;
use super::events::{RankEvents, SampleRate};
use super::findings::JobFindings;
use super::followed::{FollowedThread, live_memory};
use super::lifecycle::SampledLifecycle;
use super::placer::Placer;
use super::resources::ResourceMeter;
use super::ring::SampleAccess;
use crate::reading::{RankResources, SamplerReading, StackPlace};

/// The most threads of one rank that are followed.
const MAX_THREADS: usize = 1024;
/// The rank's threads are listed once those that are not active have run for this long together.
/// One of them becomes active once it has run for as long. MPI's own helper threads mostly sleep,
/// and each ring is memory that the kernel cannot reclaim.
const BUSY_NS: u64 = 10_000_000;
/// How often the threads are listed in any case, and the rank's memory and files are read.
const LISTING_NS: u64 = 2_000_000_000;
/// Sleeps are polled for this long after a thread has last slept, and for half as long at first.
const POLLING_NS: u64 = 1_100_000_000;

pub(crate) struct Sampler {
    pid: u32,
    events: RankEvents,
    placer: Placer,
    threads: BTreeMap<u32, FollowedThread>,
    /// When the threads were last listed, and when they were last read.
    listed_at: u64,
    read_at: u64,
    /// The threads whose sleeps are polled, each with the time until which.
    polled: BTreeMap<u32, u64>,
    /// The process's CPU time at the last reading, and the part so far that no listed thread has.
    cpu_ns: u64,
    unlisted_ns: i64,
    cpus: BTreeSet<usize>,
    freezers: Vec<FreezerState>,
    resources: ResourceMeter,
    /// Whether a sample has found MPI reading or writing a descriptor.
    has_mpi_transfer: bool,
    pub lifecycle: SampledLifecycle,
    /// The rank's part of the next reading.
    next: SamplerReading,
    /// How many samples have been taken since the last reading.
    taken: u64,
    /// How many samples have been lost since the last call of `take_lost`.
    lost: u64,
}

impl Sampler {
    /// Starts sampling the main thread. Opening the machine's first perf event of this kind can
    /// block for tens of milliseconds.
    pub fn start(
        pid: u32,
        rate: SampleRate,
        access: Option<SampleAccess>,
        findings: JobFindings,
        code: impl FnOnce() -> CodeMap,
    ) -> io::Result<Self> {
        // The ring fills while the files are read.
        let mut events = RankEvents::new(pid, rate, access);
        events.add_thread(pid)?;
        let mut threads: BTreeMap<_, _> = thread_ids(pid)
            .into_iter()
            .chain([pid])
            .map(|tid| (tid, FollowedThread::new(pid, tid)))
            .collect();
        for thread in threads.values_mut() {
            thread.take_awake_ns();
            thread.take_dispatches();
        }
        if let Some(main) = threads.get_mut(&pid) {
            (main.is_active, main.calls_mpi) = (true, true);
            main.has_slept();
        }
        let (now, mounts) = (kernel_monotonic_ns(), os::cgroup_mounts());
        Ok(Self {
            pid,
            events,
            threads,
            listed_at: 0,
            read_at: now,
            polled: [(pid, now + POLLING_NS / 2)].into(),
            cpu_ns: process_cpu_ns(pid).unwrap_or(0),
            unlisted_ns: 0,
            cpus: BTreeSet::new(),
            resources: ResourceMeter::start(pid, MemoryLimit::of(pid, &mounts).map(|it| it.bytes)),
            has_mpi_transfer: false,
            freezers: FreezerState::all(pid, &mounts),
            placer: Placer::new(code(), findings),
            lifecycle: SampledLifecycle::default(),
            next: SamplerReading::default(),
            taken: 0,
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

    pub fn mpi_version(&self) -> Option<String> {
        self.placer.code().mpi_version()
    }

    pub fn access(&self) -> Option<SampleAccess> {
        self.events.access
    }

    pub fn rate(&self) -> SampleRate {
        self.events.rate
    }

    pub fn set_period(&mut self, period_ns: u64) {
        self.events.set_period(period_ns);
    }

    /// How many threads are being sampled, or CPUs in their place.
    pub fn sampled_threads(&self) -> usize {
        self.events.count()
    }

    pub fn has_thread_events(&self) -> bool {
        self.events.has_thread_events()
    }

    /// Takes in whether any rank of the node [has events of threads](Self::has_thread_events).
    pub fn set_node_has_thread_events(&mut self, has_any: bool) {
        self.events.node_has_thread_events = has_any;
    }

    /// Whether a thread that calls MPI is sampled only at polls.
    pub fn samples_on_request(&self) -> bool {
        self.threads.iter().any(|(&tid, thread)| thread.calls_mpi && self.events.is_on_request(tid))
    }

    /// Whether the threads switch so often that their CPUs are sampled in their place.
    pub fn samples_cpus(&self) -> bool {
        self.events.has_cpu_events()
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    pub fn resources(&self) -> RankResources {
        let cpus = Some(self.cpus.len() as u32).filter(|&count| count > 0);
        RankResources { cpus, ..self.resources.totals() }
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
        self.threads.entry(tid).or_insert_with(|| FollowedThread::new(self.pid, tid)).calls_mpi =
            true;
        self.activate(tid);
        tid
    }

    fn activate(&mut self, tid: u32) {
        if let Some(thread) = self.threads.get_mut(&tid).filter(|thread| !thread.is_active) {
            thread.is_active = true;
            drop(self.events.add_thread(tid));
            self.cpus.extend(affinity::get(tid).unwrap_or_default());
        }
    }

    /// Places the samples that have been taken, and follows the rank's [`lifecycle`](Self::lifecycle).
    pub fn collect(&mut self) {
        let now = kernel_monotonic_ns();
        let Self { events, placer, lifecycle, next, .. } = self;
        let period_ns = events.rate.period_ns;
        self.lost += events.drain(|sample| {
            self.taken += 1;
            let tid = sample.tid;
            let Some(thread) = self.threads.get_mut(&tid).filter(|it| it.is_active) else { return };
            let instruction = sample.copy.registers.instruction;
            let is_stepping = placer.is_stepping(instruction);
            if is_stepping || sample.is_in_kernel && placer.is_in_function(instruction) {
                next.trapped_ns += period_ns;
            }
            if is_stepping {
                return;
            }
            let (place, caller) = placer.place(sample.copy);
            thread.last_place = place;
            let call = placer.call_digest(sample.copy);
            let is_same_call = std::mem::replace(&mut thread.last_call, call) == call;
            if lifecycle.add(tid, sample.time, place) {
                thread.calls_mpi |= matches!(place, StackPlace::Call(_));
                thread.new.callers.extend(caller.map(|caller| (caller, period_ns)));
                *thread.new.profile.entry(place).or_default() += period_ns as f64;
                thread.new.count += 1;
                if call.is_none() || !is_same_call {
                    thread.new.calls.push(caller);
                }
                let found = placer.describe_or_hold(sample.copy, place, None);
                match found.activity {
                    Some(it) if sample.is_requested => {
                        thread.requested.add(it, sample.is_in_kernel)
                    }
                    activity => thread.usage.running.extend(activity.map(|it| (it, period_ns))),
                }
                next.usage.chains.extend(found.chain.map(|it| (it, period_ns)));
                self.has_mpi_transfer |= found.is_mpi_transfer;
            }
        });
        // `MPI_Init` mostly sleeps.
        if lifecycle.started_at.is_none()
            && let Some(main) = self.threads.get_mut(&self.pid)
        {
            if let Some(sleep) = main.find_sleep(placer, &self.freezers) {
                lifecycle.add(self.pid, now, sleep.placed.0);
            }
            main.take_awake_ns();
            (self.read_at, self.cpu_ns) = (now, process_cpu_ns(self.pid).unwrap_or(0));
            self.polled.insert(self.pid, now + POLLING_NS);
        }
    }

    /// Whether [`poll`](Self::poll) should be called between readings.
    pub fn has_sleepers(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Looks where the threads that have lately slept are now. A sleeping thread causes no samples.
    pub fn poll(&mut self) {
        let now = kernel_monotonic_ns();
        self.polled.retain(|_, until| now < *until);
        for tid in self.polled.keys().copied().collect::<Vec<_>>() {
            if !self.add_sleep(tid, now) {
                self.events.request(tid);
            }
        }
    }

    /// Returns whether the thread is asleep.
    fn add_sleep(&mut self, tid: u32, now: u64) -> bool {
        let Some(thread) = self.threads.get_mut(&tid) else { return false };
        thread.missed_waits.polls += 1;
        let Some(sleep) = thread.find_sleep(&mut self.placer, &self.freezers) else { return false };
        if self.lifecycle.add(tid, now, sleep.placed.0) {
            thread.add_sleep(sleep);
        }
        true
    }

    /// Chooses the events by the threads' dispatches since the previous reading, `elapsed_ns` ago.
    /// Returns what those have cost.
    fn follow_dispatches(&mut self, elapsed_ns: u64, now: u64) -> u64 {
        let (mut cost_ns, mut active) = (0, Vec::new());
        for (&tid, thread) in self.threads.iter_mut().filter(|(_, thread)| thread.is_active) {
            cost_ns += self.events.follow_dispatches(tid, thread.take_dispatches(), elapsed_ns);
            active.push(tid);
        }
        self.events.follow_cpus(&self.cpus, &active);
        let on_request = active.into_iter().filter(|&tid| self.events.is_on_request(tid));
        self.polled.extend(on_request.map(|tid| (tid, now + POLLING_NS)));
        cost_ns
    }

    /// Where each thread has been since the previous reading, which was `elapsed_ns` of running time
    /// ago. Call [`collect`](Self::collect) first. The rank's `is_last` reading takes in everything.
    pub fn read(&mut self, elapsed_ns: u64, is_last: bool) -> SamplerReading {
        let (mut reading, now) = (std::mem::take(&mut self.next), kernel_monotonic_ns());
        // The rank can have started before the sampler.
        let followed_ns =
            elapsed_ns.min(now.saturating_sub(std::mem::replace(&mut self.read_at, now)));
        let is_due =
            elapsed_ns > 0 && (is_last || now.saturating_sub(self.listed_at) >= LISTING_NS);
        if self.lifecycle.is_started_by_samples() {
            self.resources.start_late();
        }
        let mut awake = self.read_active();
        if is_due || elapsed_ns > 0 && self.unlisted_ns >= BUSY_NS as i64 {
            reading.usage.unseen_ns = self.list_threads(&mut awake);
        }
        let lives = awake.get(&self.pid).is_some_and(Option::is_some);
        for (tid, awake) in awake {
            self.follow_sleep(tid, followed_ns, awake, is_last);
            let has_exited = lives && awake.is_none();
            self.read_thread(tid, followed_ns, awake, has_exited, &mut reading);
            if has_exited {
                self.threads.remove(&tid);
                self.events.remove_thread(tid);
            }
        }
        reading.cost_ns = self.events.interrupts_ns(std::mem::take(&mut self.taken), followed_ns);
        if elapsed_ns > 0 {
            reading.cost_ns += self.follow_dispatches(followed_ns, now);
        }
        if elapsed_ns > 0 && self.events.access.is_some_and(|access| !access.sees_kernel) {
            reading.usage.kernel_work = Some(self.resources.read_kernel_work());
        } else if is_due {
            self.resources.read_files();
        }
        // The last samples can be of `MPI_Finalize`, which closes its files.
        self.resources.mpi_reads_and_writes |= self.has_mpi_transfer && !is_last;
        if is_due {
            self.listed_at = now;
            self.resources.read_memory();
        }
        reading.placed = self.placer.retry(live_memory(self.pid));
        reading.usage.callbacks = std::mem::take(&mut self.placer.callbacks);
        reading.usage.released = std::mem::take(&mut self.placer.released);
        for thread in self.threads.values_mut() {
            reading.placed.iter().for_each(|&(number, place)| thread.place_pending(number, place));
        }
        reading
    }

    /// If a thread has slept, looks where it is now, and has it polled if that is not enough.
    fn follow_sleep(&mut self, tid: u32, elapsed_ns: u64, awake: Option<[u64; 2]>, is_last: bool) {
        let thread = self.threads.get_mut(&tid);
        let Some(thread) = thread.filter(|it| it.asleep_ns(elapsed_ns, awake).is_some()) else {
            return;
        };
        if thread.needs_polling() {
            self.polled.insert(tid, self.read_at + POLLING_NS);
        }
        if !thread.has_new_sleeps() && !is_last {
            self.add_sleep(tid, self.read_at);
        }
    }

    fn read_thread(
        &mut self,
        tid: u32,
        elapsed_ns: u64,
        awake: Option<[u64; 2]>,
        has_exited: bool,
        reading: &mut SamplerReading,
    ) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let mut usage = thread.take_usage(elapsed_ns, awake);
        if self.events.is_on_request(tid) {
            thread.weigh_requested(&mut usage);
        }
        if has_exited {
            usage.elapsed_ns = usage.running_ns;
        }
        let position = if tid == self.pid { 0 } else { reading.usage.threads.len() };
        reading.usage.threads.insert(position, usage);
        let (samples, sleeps) =
            thread.take_samples(elapsed_ns, awake, self.events.has_covered(tid));
        let chains = sleeps.iter().filter_map(|(it, time_ns)| Some((it.findings.chain?, *time_ns)));
        reading.usage.chains.extend(chains);
        if thread.calls_mpi {
            reading.threads.insert(tid, samples);
        }
    }

    /// Each active thread's new time on a CPU and in the run queue.
    fn read_active(&mut self) -> BTreeMap<u32, Option<[u64; 2]>> {
        let active = self.threads.iter_mut().filter(|(_, thread)| thread.is_active);
        let awake: BTreeMap<_, _> = active.map(|(&tid, it)| (tid, it.take_awake_ns())).collect();
        if let Some(cpu_ns) =
            process_cpu_ns(self.pid).filter(|_| awake.values().any(Option::is_some))
        {
            let sampled_ns = |tid| self.threads[tid].usage.running.iter().map(|it| it.1).sum();
            let known_ns: u64 =
                awake.iter().map(|(tid, it)| it.map_or_else(|| sampled_ns(tid), |it| it[0])).sum();
            let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut self.cpu_ns, cpu_ns));
            self.unlisted_ns += used_ns as i64 - known_ns as i64;
        }
        awake
    }

    /// Finds the new threads, and adds those that have become active to `awake`. Returns the CPU
    /// time of threads that have ended unseen.
    fn list_threads(&mut self, awake: &mut BTreeMap<u32, Option<[u64; 2]>>) -> u64 {
        let ids = thread_ids(self.pid);
        if ids.is_empty() {
            return 0;
        }
        self.threads.retain(|tid, thread| thread.is_active || ids.contains(tid));
        for tid in ids {
            let thread =
                self.threads.entry(tid).or_insert_with(|| FollowedThread::new(self.pid, tid));
            if thread.is_active {
                self.cpus.extend(affinity::get(tid).unwrap_or_default());
                continue;
            }
            let is_busy =
                thread.unreported_ns().is_some_and(|[running_ns, _]| running_ns >= BUSY_NS);
            // An OpenMP thread waits for work, however little of it there has been.
            let is_new =
                thread.last_sleep.is_none_or(|it| matches!(it.placed.0, StackPlace::Pending(_)));
            let sleep =
                (is_new && !is_busy).then(|| thread.find_sleep(&mut self.placer, &self.freezers));
            let activity = sleep.flatten().and_then(|sleep| sleep.findings.activity);
            let waits = activity.is_some_and(|it| {
                it.part == TimePart::ThreadIdle && it.is_under_openmp == Some(true)
            });
            let new = thread.take_awake_ns();
            self.unlisted_ns -= new.map_or(0, |[running_ns, _]| running_ns as i64);
            if is_busy || waits {
                thread.take_dispatches();
                awake.insert(tid, new);
                self.activate(tid);
            }
        }
        // What is left under the limit is the lag between the two clocks.
        let unseen_ns = if self.unlisted_ns >= BUSY_NS as i64 { self.unlisted_ns } else { 0 };
        self.unlisted_ns -= unseen_ns;
        unseen_ns as u64
    }
}

fn thread_ids(pid: u32) -> BTreeSet<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).take(MAX_THREADS).collect()
}

fn process_cpu_ns(pid: u32) -> Option<u64> {
    cpu_time(pid).map(|time| time.as_nanos() as u64)
}

//! Chooses the perf events that sample a rank, by how often its threads are dispatched.
//!
//! Each thread starts with a timer of its own. That costs it at every context switch, so a thread
//! that switches often is sampled only on request. If even that costs too much, the rank's CPUs are
//! sampled in place of its threads. It stays so, since opening the machine's only event of a thread
//! would hold up the observer for tens of milliseconds.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use super::dispatches::{self, EventState};
use super::filter::sample_filter;
use super::ring::{SampleAccess, SampleRing, StackSample};

/// A shorter time says too little about how often a thread is dispatched.
const MIN_JUDGED_NS: u64 = 50_000_000;
/// A CPU's event interrupts whatever runs there, so a rank may have only as many as it has use for.
/// A thread that is bound to a core can have two CPUs.
const CPUS_PER_THREAD: usize = 2;

/// How often each thread is sampled and read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SampleRate {
    /// The CPU time between two samples.
    pub period_ns: u64,
    /// The most samples that come between two readings, at any period that may be set later.
    pub per_reading: usize,
}

/// Whether the rank's CPUs are sampled.
enum CpuSampling {
    Unneeded,
    Wanted,
    /// With the program that drops the samples of other processes.
    Started(OwnedFd),
    Refused,
}

pub(super) struct RankEvents {
    pid: u32,
    pub rate: SampleRate,
    /// `None` where perf events are forbidden. The time on a CPU is then not divided.
    pub access: Option<SampleAccess>,
    /// Whether any thread on the node has an event.
    pub node_has_thread_events: bool,
    /// The events by thread id and by CPU. At most one of the two has any.
    threads: BTreeMap<u32, SampleRing>,
    cpus: BTreeMap<usize, SampleRing>,
    cpu_sampling: CpuSampling,
}

impl RankEvents {
    pub fn new(pid: u32, rate: SampleRate, access: Option<SampleAccess>) -> Self {
        Self {
            pid,
            rate,
            access,
            node_has_thread_events: true,
            threads: BTreeMap::new(),
            cpus: BTreeMap::new(),
            cpu_sampling: CpuSampling::Unneeded,
        }
    }

    pub fn count(&self) -> usize {
        self.threads.len() + self.cpus.len()
    }

    pub fn has_thread_events(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn has_cpu_events(&self) -> bool {
        !self.cpus.is_empty()
    }

    pub fn add_thread(&mut self, tid: u32) -> io::Result<()> {
        let Some(access) = self.access.filter(|_| self.cpus.is_empty()) else { return Ok(()) };
        let open =
            |samples| SampleRing::of_thread(tid, self.rate.period_ns, samples, access.sees_kernel);
        // An ordinary user may lock little memory, so a ring of the least size stands in for a
        // refused one.
        let ring = open(self.rate.per_reading).or_else(|_| open(0))?;
        self.threads.insert(tid, ring);
        Ok(())
    }

    pub fn remove_thread(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    pub fn set_period(&mut self, period_ns: u64) {
        if std::mem::replace(&mut self.rate.period_ns, period_ns) != period_ns {
            let rings = self.threads.values().chain(self.cpus.values());
            rings.filter(|ring| !ring.is_on_request).for_each(|ring| ring.set_period(period_ns));
        }
    }

    pub fn is_on_request(&self, tid: u32) -> bool {
        self.threads.get(&tid).is_some_and(|ring| ring.is_on_request)
    }

    /// Asks for a sample of a thread that [has no timer](Self::is_on_request).
    pub fn request(&self, tid: u32) {
        self.threads.get(&tid).filter(|ring| ring.is_on_request).inspect(|ring| ring.request());
    }

    /// Consumes the waiting samples. Returns how many were lost because a ring was full.
    pub fn drain(&mut self, mut each: impl FnMut(StackSample)) -> u64 {
        let rings = self.threads.values_mut().chain(self.cpus.values_mut());
        rings.map(|ring| ring.drain(&mut each)).sum()
    }

    /// Whether the last [`drain`](Self::drain) had all the samples that the thread's time was due.
    pub fn has_covered(&self, tid: u32) -> bool {
        match self.threads.get(&tid) {
            Some(ring) => !ring.was_full,
            None => self.has_cpu_events() && self.cpus.values().all(|ring| !ring.was_full),
        }
    }

    /// What the interrupts have cost in `elapsed_ns`, in which the rank had so many `samples`. A
    /// CPU's event is charged for every interrupt, since those of other ranks hold this one up too.
    pub fn interrupts_ns(&self, samples: u64, elapsed_ns: u64) -> u64 {
        let cost_ns = self.access.map_or(0, |access| access.cost_ns);
        (samples * cost_ns).max(self.cpus.len() as u64 * cost_ns * elapsed_ns / self.rate.period_ns)
    }

    /// Has a thread sampled only on request while its dispatches would cost more than its samples.
    /// Returns what the `dispatches` of the last `elapsed_ns` have cost.
    pub fn follow_dispatches(&mut self, tid: u32, dispatches: u64, elapsed_ns: u64) -> u64 {
        let Some(SampleAccess { cost_ns, .. }) = self.access else { return 0 };
        let Some(ring) = self.threads.get_mut(&tid) else {
            let closed_ns = EventState::Closed.cost_ns(dispatches, cost_ns);
            return if self.node_has_thread_events { closed_ns } else { 0 };
        };
        let state = if ring.is_on_request { EventState::Off } else { EventState::On };
        if elapsed_ns >= MIN_JUDGED_NS {
            ring.request_spread_ns = dispatches::request_spread_ns(dispatches, elapsed_ns);
            let affordable = dispatches::affordable(elapsed_ns, self.rate.period_ns);
            if !ring.is_on_request && dispatches > affordable {
                ring.sample_on_request();
            } else if ring.is_on_request && dispatches < affordable / 2 {
                // A new event is free of any request that is still open.
                self.remove_thread(tid);
                drop(self.add_thread(tid));
            }
            if matches!(self.cpu_sampling, CpuSampling::Unneeded)
                && dispatches::are_too_many(dispatches, elapsed_ns, cost_ns)
            {
                self.cpu_sampling = CpuSampling::Wanted;
            }
        }
        state.cost_ns(dispatches, cost_ns)
    }

    /// Samples the `cpus` that the threads `tids` may run on, if their dispatches have called for it.
    pub fn follow_cpus(&mut self, cpus: &BTreeSet<usize>, tids: &[u32]) {
        let are_few = (1..=CPUS_PER_THREAD * tids.len()).contains(&cpus.len());
        if are_few && matches!(self.cpu_sampling, CpuSampling::Wanted) {
            self.cpu_sampling =
                sample_filter(self.pid).map_or(CpuSampling::Refused, CpuSampling::Started);
        }
        let CpuSampling::Started(filter) = &self.cpu_sampling else { return };
        let SampleRate { period_ns, per_reading } = self.rate;
        let is_covered = cpus.iter().all(|&cpu| {
            let open = || SampleRing::of_cpu(cpu, filter.as_fd(), period_ns, per_reading);
            self.cpus.contains_key(&cpu)
                || are_few && open().map(|ring| self.cpus.insert(cpu, ring)).is_ok()
        });
        if is_covered {
            self.threads.clear();
            return;
        }
        self.cpus.clear();
        self.cpu_sampling = CpuSampling::Refused;
        for &tid in tids {
            if !self.threads.contains_key(&tid) {
                drop(self.add_thread(tid));
            }
        }
    }
}

//! Takes the usage samples from which the controller's adaptive policy decides.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use lockstep_model::{JobId, SharedMemory, SharingEvent, Time, UsageSample};
use lockstep_sys::cgroup::MemoryLimit;
use lockstep_sys::clock::now;
use lockstep_sys::os::cgroup_mounts;
use procfs::{Current, Meminfo};

use super::meter::with_ranks;
use super::state::Supervisor;
use crate::time_slicer::SlicerCommand;

/// Interactive jobs are sampled this many times as often, to notice quickly that they have work.
const INTERACTIVE_FACTOR: u32 = 4;

impl<E: From<SharingEvent>> Supervisor<E> {
    /// When the next sample is due, if the controller wants any.
    pub(super) fn next_usage_sample(&self) -> Option<Time> {
        let is_wanted =
            self.samples.interval.is_some() && self.slicing.is_some() && !self.jobs.is_empty();
        is_wanted.then_some(self.samples.next)
    }

    /// Asks the time slicer for the jobs' frozen times, which a sample needs.
    pub(super) fn begin_usage_sample(&mut self) {
        let is_urgent = self.jobs.values().any(|job| job.description().is_interactive());
        let factor = if is_urgent { INTERACTIVE_FACTOR } else { 1 };
        self.samples.next = now() + self.samples.interval.unwrap_or_default() / factor;
        self.tell_slicer(SlicerCommand::FrozenTimes);
    }

    /// Completes a sample with the time slicer's answer, and queues it for the controller.
    pub(super) fn finish_usage_sample(&mut self, at: Time, frozen: &BTreeMap<JobId, Duration>) {
        if self.next_usage_sample().is_none() {
            return;
        }
        let is_full = at >= self.samples.next_full;
        let mut views = Vec::new();
        if is_full {
            let interval = self.samples.interval.unwrap_or_default();
            self.samples.next_full = at + (interval - interval / INTERACTIVE_FACTOR / 2);
            views = self.observer.live();
        }
        let mut jobs = BTreeMap::new();
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.ending.is_none()) {
            let is_interactive = job.description().is_interactive();
            let Some(&frozen) = frozen.get(&id).filter(|_| is_full || is_interactive) else {
                continue;
            };
            let whole = job.measure(at, frozen);
            let view = views.iter().find(|view| view.launched == Some(id) && !is_interactive);
            jobs.insert(id, view.map_or(whole, |view| with_ranks(whole, &view.totals)));
        }
        self.emit(SharingEvent::Usage(UsageSample {
            at,
            cores: self.cores,
            memory: shared_memory(),
            jobs,
        }));
    }
}

/// The machine's memory, or that of the agent's cgroup if less of it is left. Jobs start below that
/// cgroup.
fn shared_memory() -> Option<SharedMemory> {
    static LIMIT: LazyLock<Option<MemoryLimit>> =
        LazyLock::new(|| MemoryLimit::of(std::process::id(), &cgroup_mounts()));
    let machine = Meminfo::current().ok()?;
    let machine =
        SharedMemory { total_bytes: machine.mem_total, available_bytes: machine.mem_available? };
    let limited = |it: &MemoryLimit| {
        Some(SharedMemory { total_bytes: it.bytes, available_bytes: it.available_bytes()? })
    };
    LIMIT.iter().filter_map(limited).chain([machine]).min_by_key(|it| it.available_bytes)
}

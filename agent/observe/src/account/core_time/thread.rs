//! Divides one thread's life between the parts of core time.
//!
//! The scheduler says exactly for how long a thread ran, stood in line and slept. Samples divide the
//! first, and the places in which the thread was found asleep divide the last.

use std::collections::BTreeMap;

use lockstep_model::{CoreTime, TimePart};

use crate::reading::{Activity, KernelWork, ThreadUsage};

/// From this many samples on, they also divide the time in which there was none.
const ENOUGH_SAMPLES: usize = 5;
/// Sleep that was never found is taken for time stolen by a hypervisor, up to this share of a life.
const STOLEN_SHARE: f64 = 0.05;
/// A thread that computes for less than this share of its life is not one of the program's workers.
const WORKING_SHARE: f64 = 0.02;
/// The most that the scheduler's statistics and the samples are taken to be ahead of the clock.
const MAX_LAG_NS: f64 = 100e6;
/// Rough costs in the kernel of a page fault, of a `read` or `write`, and of each of their bytes.
/// Only their ratios matter, unless they fall short of the kernel's time by [`MAX_UNDERESTIMATE`].
const KERNEL_COSTS_NS: [f64; 3] = [1000.0, 1000.0, 0.5];
const MAX_UNDERESTIMATE: f64 = 20.0;

/// Time that samples divide.
#[derive(Clone, Debug, Default)]
struct Division {
    divided: CoreTime,
    /// The time of each held stack, by its number. It is unknown until the stack is released.
    held_ns: BTreeMap<u32, f64>,
    /// The time of the readings that had no sample.
    undivided_ns: f64,
    samples: usize,
}

impl Division {
    fn total_ns(&self) -> f64 {
        self.divided.total() + self.held_ns.values().sum::<f64>() + self.undivided_ns
    }

    /// Divides `time_ns` in the ratio of the samples' weights, and returns each one's piece.
    fn add(&mut self, time_ns: f64, mut samples: Vec<(Activity, f64)>) -> Vec<(Activity, f64)> {
        samples.retain(|&(_, weight)| weight > 0.0);
        let sum: f64 = samples.iter().map(|(_, weight)| weight).sum();
        for (activity, weight) in &mut samples {
            *weight *= time_ns / sum;
            match activity.held {
                Some(number) => *self.held_ns.entry(number).or_default() += *weight,
                None => self.divided[activity.part] += *weight,
            }
        }
        self.undivided_ns += if samples.is_empty() { time_ns } else { 0.0 };
        self.samples += samples.len();
        samples
    }

    /// Gives a held stack's time to its activity, and returns that piece.
    fn release(&mut self, number: u32, activity: Activity) -> Option<(Activity, f64)> {
        let time_ns = self.held_ns.remove(&number)?;
        self.divided[activity.part] += time_ns;
        Some((activity, time_ns))
    }

    fn parts(&self) -> CoreTime {
        // A stop is no guide to what the thread did at other times.
        let known = self.divided.running();
        let most_ns = if self.samples >= ENOUGH_SAMPLES { f64::MAX } else { 2.0 * known.total() };
        let spread = known.shares().unwrap_or_default().times(self.undivided_ns.min(most_ns));
        let mut parts = self.divided + spread;
        parts[TimePart::Unknown] += (self.undivided_ns - spread.total()).max(0.0);
        parts[TimePart::Unknown] += self.held_ns.values().sum::<f64>();
        parts
    }
}

/// What is known of the whole rank's time since the previous reading.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::account) struct RankInterval {
    pub parked_ns: u64,
    /// Whether Lockstep has frozen the rank. The rank's clock has then left that time out.
    pub was_frozen: bool,
    pub was_stopped: bool,
    pub kernel_work: Option<KernelWork>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ThreadTime {
    pub life_ns: f64,
    pub queued_ns: f64,
    running: Division,
    asleep: Division,
    /// What the time asleep and the time in the kernel were last found to be below zero.
    lag_ns: [f64; 2],
    /// The time outside and under an OpenMP runtime, as far as the stacks showed it.
    pub by_openmp_ns: [f64; 2],
    /// The time in which the stacks showed a helper of MPI or of a GPU's runtime.
    helping_ns: f64,
    is_under_openmp: bool,
}

/// Adds what `lag_ns` owes to a time, and keeps what is then below zero for the next call.
fn without_lag(time_ns: f64, lag_ns: &mut f64) -> f64 {
    let sum = time_ns + *lag_ns;
    *lag_ns = sum.clamp(-MAX_LAG_NS, 0.0);
    sum.max(0.0)
}

impl ThreadTime {
    /// Returns the pieces into which the new time, and that of the `released` stacks, was divided.
    pub fn add(
        &mut self,
        usage: &ThreadUsage,
        rank: RankInterval,
        released: &[(u32, Activity)],
    ) -> Vec<(Activity, f64)> {
        let [elapsed_ns, running_ns, queued_ns] =
            [usage.elapsed_ns, usage.running_ns, usage.queued_ns].map(|it| it as f64);
        let mut samples: Vec<_> =
            usage.running.iter().map(|&(it, time_ns)| (it, time_ns as f64)).collect();
        if let Some(work) = rank.kernel_work {
            let sampled_ns: f64 = samples.iter().map(|(_, time_ns)| time_ns).sum();
            let kernel_ns = without_lag(running_ns - sampled_ns, &mut self.lag_ns[1]);
            samples.extend(divide_kernel_time(kernel_ns, work, &samples));
        }
        let mut pieces = self.running.add(running_ns, samples);

        let asleep_ns = without_lag(elapsed_ns - running_ns - queued_ns, &mut self.lag_ns[0]);
        let parked_ns = asleep_ns.min(rank.parked_ns as f64);
        let waiting = if self.is_under_openmp && !self.calls_mpi() {
            TimePart::ThreadIdle
        } else {
            TimePart::Mpi
        };
        self.asleep.divided[waiting] += parked_ns;
        let is_ours =
            |it: &Activity| it.part == TimePart::Stopped && (rank.was_frozen || rank.parked_ns > 0);
        let sleeps = match rank.was_stopped {
            true => vec![(Activity::of(TimePart::Stopped), 1.0)],
            false => usage.asleep.iter().filter(|it| !is_ours(it)).map(|&it| (it, 1.0)).collect(),
        };
        pieces.extend(self.asleep.add(asleep_ns - parked_ns, sleeps));
        for division in [&mut self.running, &mut self.asleep] {
            pieces.extend(released.iter().filter_map(|&(number, it)| division.release(number, it)));
        }

        self.life_ns += elapsed_ns;
        self.queued_ns += queued_ns;
        for &(activity, time_ns) in &pieces {
            self.helping_ns += if activity.is_helper { time_ns } else { 0.0 };
            if let Some(is_under) = activity.is_under_openmp {
                self.by_openmp_ns[usize::from(is_under)] += time_ns;
                self.is_under_openmp |= is_under;
            }
        }
        pieces
    }

    pub fn parts(&self) -> CoreTime {
        let is_stolen =
            self.asleep.samples == 0 && self.asleep.undivided_ns <= STOLEN_SHARE * self.life_ns;
        let (mut running, mut asleep) = (self.running.clone(), self.asleep.clone());
        if is_stolen {
            running.undivided_ns += std::mem::take(&mut asleep.undivided_ns);
        }
        let mut parts = running.parts() + asleep.parts();
        parts[TimePart::Starved] += self.queued_ns;
        parts
    }

    /// The time that samples have divided directly.
    pub fn divided(&self) -> CoreTime {
        self.running.divided + self.asleep.divided
    }

    /// The part of [`TimePart::ThreadIdle`] for which the thread needed no core.
    pub fn idle_asleep_ns(&self) -> f64 {
        self.asleep.parts()[TimePart::ThreadIdle]
    }

    pub fn calls_mpi(&self) -> bool {
        self.running.divided[TimePart::Mpi] + self.asleep.divided[TimePart::Mpi] > 0.0
    }

    pub fn is_under_openmp(&self) -> bool {
        self.is_under_openmp
    }

    /// Whether the thread computes or waits for work, and so has a core.
    pub fn is_worker(&self) -> bool {
        let parts = self.running.parts();
        let busy_ns = parts.total() - parts[TimePart::ThreadIdle];
        let is_helper = self.helping_ns > (self.running.total_ns() + self.asleep.total_ns()) / 4.0;
        !is_helper
            && (self.is_under_openmp || self.calls_mpi() || busy_ns > WORKING_SHARE * self.life_ns)
    }
}

/// Divides a thread's time in the kernel by what can have caused it: page faults, files, and the
/// waiting loops among its `samples`, which yield or poll.
fn divide_kernel_time(
    time_ns: f64,
    work: KernelWork,
    samples: &[(Activity, f64)],
) -> Vec<(Activity, f64)> {
    let [fault_ns, call_ns, byte_ns] = KERNEL_COSTS_NS;
    let files_ns = work.file_calls as f64 * call_ns + work.file_bytes as f64 * byte_ns;
    let mut causes = vec![
        (Activity::of(TimePart::Compute), work.page_faults as f64 * fault_ns),
        (Activity::of(TimePart::Io), files_ns),
    ];
    let loops = [TimePart::Mpi, TimePart::ThreadIdle, TimePart::Device];
    causes.extend(samples.iter().filter(|(it, _)| loops.contains(&it.part)));
    // Interrupts and stray calls take a little of any code's time.
    causes.extend(samples.iter().map(|&(it, time_ns)| (it, time_ns / 100.0)));
    let sum: f64 = causes.iter().map(|(_, weight)| weight).sum();
    let factor = (time_ns / sum.max(1.0)).min(MAX_UNDERESTIMATE);
    causes.iter_mut().for_each(|(_, weight)| *weight *= factor);
    causes.push((Activity::of(TimePart::Unknown), time_ns - sum * factor));
    causes
}

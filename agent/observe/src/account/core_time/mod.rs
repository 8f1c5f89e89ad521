//! Sums the threads of a rank into its core time, and into the time of the program's functions.

#[cfg(test)]
mod tests;
mod thread;

use std::collections::BTreeMap;

use lockstep_model::{CoreTime, FunctionTime, Threading, TimePart};

pub(super) use self::thread::RankInterval;
use self::thread::ThreadTime;
use super::bounded::room_for;
use crate::reading::{ProgramFunction, UsageReading};

/// The measured MPI time includes waiting for a CPU and being stopped. It replaces the samples'
/// only while those two are under this share of the time.
const MAX_DISTURBED_SHARE: f64 = 0.05;
/// Less CPU time of unseen threads than this share of the rank's time is the clocks' error.
const NOTABLE_UNSEEN_SHARE: f64 = 0.02;

/// What the other sources have measured of a rank.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MeasuredTimes {
    pub running_ns: f64,
    pub frozen_ns: f64,
    /// The time in MPI summed over threads, and the part of it in MPI-IO.
    pub mpi_ns: f64,
    pub mpi_io_ns: f64,
    /// The time that is neither known to be in MPI nor outside it.
    pub unknown_ns: f64,
    /// How many CPUs the rank's threads may use.
    pub cpus: Option<u32>,
}

#[derive(Debug)]
pub(super) struct RankCores {
    pub threads: u32,
    pub cores: u32,
    /// Nanoseconds, which add up to the cores times the rank's wall time.
    pub time: CoreTime,
    pub threading: Option<Threading>,
}

/// The sums over some workers.
#[derive(Clone, Copy, Debug, Default)]
struct WorkerSums {
    /// The parts of the threads that call MPI, and of the others.
    of_callers: CoreTime,
    of_others: CoreTime,
    idle_asleep_ns: f64,
    has_openmp: bool,
}

impl WorkerSums {
    fn add(&mut self, thread: &ThreadTime, is_main: bool) {
        let sum =
            if is_main || thread.calls_mpi() { &mut self.of_callers } else { &mut self.of_others };
        *sum = *sum + thread.parts();
        self.idle_asleep_ns += thread.idle_asleep_ns();
        self.has_openmp |= !is_main && thread.is_under_openmp();
    }
}

#[derive(Debug, Default)]
pub(super) struct CoreAccount {
    main: ThreadTime,
    /// The other live threads, by id.
    others: BTreeMap<u32, ThreadTime>,
    ended: WorkerSums,
    /// The most workers besides the main thread that have lived together with one that has ended.
    most_others: usize,
    unseen_ns: f64,
    /// The computing that has turned out to be inside MPI, and is in none of `functions`.
    callbacks_ns: f64,
    /// Each function's nanoseconds in all, outside parallel regions, and in formatting.
    functions: BTreeMap<(TimePart, ProgramFunction), [f64; 3]>,
}

impl CoreAccount {
    pub fn add(&mut self, reading: &UsageReading, interval: RankInterval) {
        if reading.threads.is_empty() {
            return;
        }
        let mut before = std::mem::take(&mut self.others);
        for (nth, usage) in reading.threads.iter().enumerate() {
            let thread = match nth {
                0 => &mut self.main,
                _ => self
                    .others
                    .entry(usage.tid)
                    .or_insert(before.remove(&usage.tid).unwrap_or_default()),
            };
            for (activity, time_ns) in thread.add(usage, interval, &reading.released) {
                let key =
                    activity.function.filter(|_| !activity.is_helper).map(|it| (activity.part, it));
                if let Some([all, serial, formatting]) =
                    key.and_then(|key| room_for(&mut self.functions, key))
                {
                    *all += time_ns;
                    *formatting += if activity.is_formatting { time_ns } else { 0.0 };
                    *serial += if nth == 0 && activity.is_under_openmp == Some(false) {
                        time_ns
                    } else {
                        0.0
                    };
                }
            }
        }
        for &callback in &reading.callbacks {
            let removed = self.functions.remove(&(TimePart::Compute, callback));
            self.callbacks_ns += removed.map_or(0.0, |[all, ..]| all);
        }
        // A thread that has ended was last read together with the one that took its place.
        let is_old =
            |thread: &&ThreadTime| thread.life_ns > reading.threads[0].elapsed_ns as f64 * 2.0;
        let ended: Vec<&ThreadTime> = before.values().filter(|it| it.is_worker()).collect();
        if !ended.is_empty() {
            let staying = self.others.values().filter(is_old).filter(|it| it.is_worker()).count();
            self.most_others = self.most_others.max(ended.len() + staying);
        }
        ended.into_iter().for_each(|thread| self.ended.add(thread, false));
        self.unseen_ns += reading.unseen_ns as f64;
    }

    pub fn totals(&self, measured: MeasuredTimes) -> RankCores {
        let MeasuredTimes { running_ns, frozen_ns, .. } = measured;
        let (mut sums, mut others) = (self.ended, 0);
        for thread in self.others.values().filter(|thread| thread.is_worker()) {
            sums.add(thread, false);
            others += 1;
        }
        let others = others.max(self.most_others);
        // A main thread that only waits for its workers has no core.
        let has_main = others == 0 || self.main.is_worker();
        if has_main {
            sums.add(&self.main, true);
        }
        // The sampler starts a moment after the rank. What it has seen stands for that moment too.
        let is_covered = self.main.life_ns > 0.0 && self.main.life_ns >= running_ns / 2.0;
        let scale = if is_covered { running_ns / self.main.life_ns } else { 1.0 };
        let mut of_callers = sums.of_callers.times(scale);
        of_callers[TimePart::Unknown] +=
            if is_covered { 0.0 } else { running_ns - self.main.life_ns };
        let mut time = with_measured_mpi(of_callers, measured) + sums.of_others.times(scale);
        let queued_ns = time[TimePart::Starved];

        let mut threads = others as u32 + u32::from(has_main);
        let has_unseen = self.unseen_ns > NOTABLE_UNSEEN_SHARE * running_ns;
        if has_unseen {
            time[TimePart::Unknown] += self.unseen_ns;
            let awake_ns = time.total() - sums.idle_asleep_ns * scale;
            threads = threads.max((awake_ns / running_ns.max(1.0) - 0.1).ceil() as u32);
        }
        let cores = threads.min(measured.cpus.unwrap_or(u32::MAX)).max(1);
        let mut time = fitted(time, f64::from(cores) * running_ns, sums.idle_asleep_ns * scale);
        if has_unseen {
            // Those threads can have slept or stood in line on the cores that seem to have had none.
            time[TimePart::Unknown] += std::mem::take(&mut time[TimePart::Unused]);
        }
        time[TimePart::Stopped] += f64::from(cores) * frozen_ns;

        let [outside_ns, under_ns] = self.main.by_openmp_ns;
        let serial_s = outside_ns / (outside_ns + under_ns) * running_ns / 1e9;
        let serial_s = Some(serial_s).filter(|it| sums.has_openmp && it.is_finite());
        let threading = Threading { serial_s, runqueue_s: queued_ns / 1e9, host_cpus: 0 };
        RankCores { threads, cores, time, threading: Some(threading).filter(|_| threads > 1) }
    }

    /// The addresses in the process that [`profile`](Self::profile) can hold.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.functions.keys().map(|(_, function)| function.start)
    }

    /// The functions with the most time. Offsets are still addresses in the process. `time` is the
    /// rank's, to which each part's functions are scaled.
    pub fn profile(&self, time: CoreTime) -> Vec<FunctionTime> {
        let threads = self.others.values().chain([&self.main]).filter(|it| it.is_worker());
        let divided = threads.map(ThreadTime::divided).sum::<CoreTime>()
            + self.ended.of_callers
            + self.ended.of_others;
        let listed: CoreTime =
            self.functions.iter().map(|(&(part, _), &[all, ..])| (part, all)).collect();
        let entry = |(&(part, function), &[all, serial, formatting]): (
            &(TimePart, ProgramFunction),
            &[f64; 3],
        )| {
            let in_callbacks = if part == TimePart::Compute { self.callbacks_ns } else { 0.0 };
            let factor = time[part] / (divided[part] - in_callbacks).max(listed[part]).max(1.0);
            // MPI-IO is in the part too, and in no function.
            let factor = if part == TimePart::Io { factor.min(1.0) } else { factor } / 1e9;
            FunctionTime {
                part,
                function: None,
                object: None,
                offset: function.start,
                entry_offset: function.entry,
                time_s: all * factor,
                serial_s: serial * factor,
                formatting_s: formatting * factor,
            }
        };
        let is_shown = |it: &FunctionTime| it.time_s > 0.0 && it.part != TimePart::Stopped;
        let mut profile: Vec<_> = self.functions.iter().map(entry).filter(is_shown).collect();
        profile.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
        profile.truncate(FunctionTime::MAX);
        profile
    }
}

/// Replaces the samples' estimate of the time in MPI with the measured one, and moves MPI-IO to I/O.
fn with_measured_mpi(sampled: CoreTime, measured: MeasuredTimes) -> CoreTime {
    let mut time = sampled;
    let disturbed = CoreTime::from_iter(
        [TimePart::Starved, TimePart::Stopped].map(|it| (it, std::mem::take(&mut time[it]))),
    );
    let (active_ns, disturbed_share) = (time.total(), sampled.share_of_total(disturbed.total()));
    let sampled_ns = std::mem::take(&mut time[TimePart::Mpi]);
    let unplaced_ns = std::mem::take(&mut time[TimePart::Unknown]);
    let is_sampled = unplaced_ns < active_ns / 2.0;
    let mpi_ns = match disturbed_share > MAX_DISTURBED_SHARE && is_sampled {
        true => sampled_ns,
        false => (measured.mpi_ns * (1.0 - disturbed_share)).min(active_ns),
    };
    // What the samples have missed of MPI is first taken from the time that they could not place.
    let unknown_ns = (unplaced_ns - (mpi_ns - sampled_ns).max(0.0))
        .max(measured.unknown_ns)
        .min(active_ns - mpi_ns);
    let mut time = time.shares().unwrap_or_default().times(active_ns - mpi_ns - unknown_ns);
    time[TimePart::Unknown] = (active_ns - mpi_ns - time.total()).max(0.0);
    let io_ns = mpi_ns * (measured.mpi_io_ns / measured.mpi_ns.max(1.0)).min(1.0);
    time + disturbed + CoreTime::from_iter([(TimePart::Mpi, mpi_ns - io_ns), (TimePart::Io, io_ns)])
}

/// Makes the threads' time fill the cores' exactly. Threads that outnumber their cores sleep and
/// stand in line while others use those, and that is no loss of core time.
fn fitted(mut time: CoreTime, capacity_ns: f64, idle_asleep_ns: f64) -> CoreTime {
    for (part, most_ns) in [(TimePart::ThreadIdle, idle_asleep_ns), (TimePart::Starved, f64::MAX)] {
        time[part] -= (time.total() - capacity_ns).min(most_ns).min(time[part]).max(0.0);
    }
    if time.total() > capacity_ns {
        return time.times(capacity_ns / time.total());
    }
    time[TimePart::Unused] += capacity_ns - time.total();
    time
}

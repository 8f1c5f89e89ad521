use TimePart::*;

use super::*;
use crate::reading::{Activity, KernelWork, ThreadUsage};

const MS: u64 = 1_000_000;

/// One second of a thread, with the milliseconds that it ran in each part, and where it slept.
fn thread(tid: u32, running: &[(TimePart, u64)], asleep: Option<TimePart>) -> ThreadUsage {
    ThreadUsage {
        tid,
        elapsed_ns: 1000 * MS,
        running_ns: running.iter().map(|(_, ms)| ms * MS).sum(),
        queued_ns: 0,
        running: running.iter().map(|&(part, ms)| (Activity::of(part), ms * MS)).collect(),
        asleep: asleep.map(Activity::of).into_iter().collect(),
    }
}

fn after(threads: Vec<ThreadUsage>, interval: RankInterval, mpi_ms: u64, cpus: u32) -> RankCores {
    let mut account = CoreAccount::default();
    account.add(&UsageReading { threads, ..UsageReading::default() }, interval);
    let (running_ns, mpi_ns) = (1e9, (mpi_ms * MS) as f64);
    account.totals(MeasuredTimes { running_ns, mpi_ns, cpus: Some(cpus), ..Default::default() })
}

/// The cores, and the milliseconds of each part that has any.
fn milliseconds(rank: RankCores) -> (u32, Vec<(TimePart, u64)>) {
    let parts = rank.time.parts().map(|(part, ns)| (part, (ns / 1e6).round() as u64));
    (rank.cores, parts.filter(|&(_, ms)| ms > 0).collect())
}

fn parts(threads: Vec<ThreadUsage>, mpi_ms: u64, cpus: u32) -> (u32, Vec<(TimePart, u64)>) {
    milliseconds(after(threads, RankInterval::default(), mpi_ms, cpus))
}

#[test]
fn time_off_the_cpu_goes_to_where_the_thread_was_found() {
    let main = thread(1, &[(Compute, 200), (Io, 100)], Some(Io));
    assert_eq!(parts(vec![main], 0, 8), (1, vec![(Compute, 200), (Io, 800)]));
    let unfound = thread(1, &[(Compute, 200)], None);
    assert_eq!(parts(vec![unfound], 0, 8), (1, vec![(Compute, 200), (Unknown, 800)]));
}

#[test]
fn a_held_stacks_time_is_unknown_until_it_is_released() {
    let held = |number| Activity { held: Some(number), ..Activity::of(Unknown) };
    let mut first = thread(1, &[(Compute, 500), (Unknown, 200)], None);
    (first.running[1].0, first.asleep) = (held(1), vec![held(2)]);
    let mut account = CoreAccount::default();
    let mut parts_after = |main, released, running_ns| {
        let reading = UsageReading { threads: vec![main], released, ..UsageReading::default() };
        account.add(&reading, RankInterval::default());
        milliseconds(account.totals(MeasuredTimes { running_ns, ..Default::default() })).1
    };
    assert_eq!(parts_after(first, Vec::new(), 1e9), [(Compute, 500), (Unknown, 500)]);
    let released = vec![(1, Activity::of(Device)), (2, Activity::of(Sleep))];
    assert_eq!(
        parts_after(thread(1, &[(Compute, 1000)], None), released, 2e9),
        [(Compute, 1500), (Device, 200), (Sleep, 300)]
    );
}

#[test]
fn the_measured_time_in_mpi_replaces_the_sampled() {
    let main = thread(1, &[(Compute, 600), (Mpi, 400)], None);
    assert_eq!(parts(vec![main], 350, 8), (1, vec![(Compute, 650), (Mpi, 350)]));
}

#[test]
fn with_no_samples_time_outside_mpi_is_unknown() {
    let main = ThreadUsage { running: Vec::new(), ..thread(1, &[(Compute, 1000)], None) };
    assert_eq!(parts(vec![main], 300, 8), (1, vec![(Mpi, 300), (Unknown, 700)]));
    assert_eq!(parts(Vec::new(), 300, 8), (1, vec![(Mpi, 300), (Unknown, 700)]));
}

#[test]
fn a_worker_has_a_core_and_a_thread_that_only_sleeps_has_none() {
    let [main, worker] =
        [1000, 200].map(|ms| thread(ms as u32, &[(Compute, ms)], Some(ThreadIdle)));
    let threads = vec![main, worker.clone(), thread(3, &[(Compute, 1)], Some(Sleep))];
    assert_eq!(parts(threads, 0, 8), (2, vec![(Compute, 1200), (ThreadIdle, 800)]));
    let joining = thread(1, &[(Compute, 1)], Some(ThreadIdle));
    assert_eq!(parts(vec![joining, worker], 0, 8), (1, vec![(Compute, 200), (ThreadIdle, 800)]));
}

#[test]
fn threads_that_share_a_core_lose_none_of_its_time() {
    let sharing = |tid| ThreadUsage { queued_ns: 500 * MS, ..thread(tid, &[(Compute, 500)], None) };
    let rank = after(vec![sharing(1), sharing(2)], RankInterval::default(), 0, 1);
    assert_eq!((rank.threads, rank.threading.unwrap().runqueue_s), (2, 1.0));
    assert_eq!(milliseconds(rank), (1, vec![(Compute, 1000)]));
    assert_eq!(parts(vec![sharing(1)], 0, 1), (1, vec![(Compute, 500), (Starved, 500)]));
}

#[test]
fn a_stop_inside_a_call_is_not_time_in_mpi() {
    let main = thread(1, &[(Compute, 300), (Mpi, 100)], Some(Stopped));
    assert_eq!(parts(vec![main], 700, 1), (1, vec![(Compute, 300), (Mpi, 100), (Stopped, 600)]));
}

#[test]
fn a_park_is_time_in_mpi() {
    let interval = RankInterval { parked_ns: 600 * MS, ..RankInterval::default() };
    let rank = after(vec![thread(1, &[(Compute, 400)], Some(Stopped))], interval, 600, 1);
    assert_eq!(milliseconds(rank), (1, vec![(Compute, 400), (Mpi, 600)]));
}

#[test]
fn unsampled_time_in_the_kernel_goes_to_what_can_have_caused_it() {
    let main = ThreadUsage { running_ns: 1000 * MS, ..thread(1, &[(Compute, 200)], None) };
    let share = |work, part: TimePart| {
        let interval = RankInterval { kernel_work: Some(work), ..RankInterval::default() };
        (after(vec![main.clone()], interval, 0, 1).time[part] / 1e7).round()
    };
    assert_eq!(share(KernelWork { file_bytes: 1 << 30, ..KernelWork::default() }, Io), 80.0);
    assert_eq!(share(KernelWork { page_faults: 500_000, ..KernelWork::default() }, Compute), 100.0);
    assert_eq!(share(KernelWork::default(), Unknown), 76.0);
}

#[test]
fn threads_that_came_and_went_unseen_leave_no_core_unused() {
    let (mut account, threads) = (CoreAccount::default(), vec![thread(1, &[], Some(ThreadIdle))]);
    account.add(
        &UsageReading { threads, unseen_ns: 1200 * MS, ..Default::default() },
        RankInterval::default(),
    );
    let rank = account.totals(MeasuredTimes { running_ns: 1e9, ..Default::default() });
    assert_eq!((rank.cores, rank.time[Compute], rank.time[Unused]), (2, 0.0, 0.0));
}

//! A job's series, summed over its ranks.

use std::collections::BTreeMap;

use lockstep_model::{
    Bucket, CallTotals, Efficiency, JobTotals, KindHistograms, Phase, RankTotals, SharingTotals,
};

use super::catalog;
use super::series::{Reading, Scale, Value};

/// Users choose their programs' names, and Prometheus has to store them.
const LONGEST_PROGRAM: usize = 128;

/// Readings that are exported together or not at all, such as an estimate and the flag that says
/// that it is one.
pub type Group = Vec<Reading>;

/// The job's readings, the most important first.
pub fn of_job(job: &JobTotals, user: &str) -> Vec<Group> {
    let mut groups = vec![overview(job, user)];
    groups.extend(functions(job));
    groups.extend(histograms(&job.ranks).into_iter().map(|reading| vec![reading]));
    groups
}

/// Whether no process and no stretch of time is missing from the sums.
fn is_complete(job: &JobTotals) -> bool {
    job.unobserved.is_empty() && job.ranks.iter().all(|rank| !rank.partial)
}

/// Whether the job's times can be taken at their word.
pub fn is_exact(job: &JobTotals) -> bool {
    is_complete(job) && job.ranks.iter().all(|rank| rank.exact)
}

fn overview(job: &JobTotals, user: &str) -> Group {
    let program: String =
        job.program.iter().flat_map(|name| name.chars()).take(LONGEST_PROGRAM).collect();
    let probe = job.route.map_or("", |route| route.name());
    let labels = [("program", &*program), ("user", user), ("probe", probe)];
    let mut group = vec![catalog::JOB_INFO.at(&labels, true)];

    let mut causes: BTreeMap<&str, usize> = BTreeMap::new();
    for process in &job.unobserved {
        *causes.entry(&process.cause).or_default() += 1;
    }
    group.extend(causes.into_iter().map(|(it, n)| catalog::UNOBSERVED.at(&[("cause", it)], n)));
    // Zeros would say that an unobserved job does nothing.
    if job.ranks.is_empty() {
        return group;
    }

    let ranks = || job.ranks.iter();
    group.extend(Phase::ALL.map(|phase| {
        let count = ranks().filter(|rank| rank.phase == phase).count();
        catalog::RANKS.at(&[("phase", phase.name())], count)
    }));
    group.extend([
        catalog::PARTIAL_RANKS.at(&[], ranks().filter(|rank| rank.partial).count()),
        catalog::JOB_WALL.at(&[], ranks().map(|rank| rank.wall_s).sum::<f64>()),
        catalog::JOB_MPI.at(&[], ranks().map(|rank| rank.mpi_s).sum::<f64>()),
        catalog::JOB_FROZEN.at(&[], ranks().map(|rank| rank.frozen_s).sum::<f64>()),
        catalog::JOB_STALLED.at(&[], job.stalled_s()),
        catalog::JOB_EXACT.at(&[], is_exact(job)),
    ]);
    if let Some(Efficiency { parallel, load_balance, communication }) = Efficiency::of(&job.ranks) {
        group.extend([
            catalog::EFFICIENCY.at(&[("kind", "parallel")], parallel),
            catalog::EFFICIENCY.at(&[("kind", "load_balance")], load_balance),
            catalog::EFFICIENCY.at(&[("kind", "communication")], communication),
        ]);
    }
    group.extend(job.overhead().map(|overhead| catalog::OVERHEAD.at(&[], overhead)));
    group
}

fn functions(job: &JobTotals) -> impl Iterator<Item = Group> {
    let nothing = CallTotals { bytes: Some(0), exact: is_complete(job), ..CallTotals::default() };
    let mut sums: BTreeMap<&str, CallTotals> = BTreeMap::new();
    for (function, calls) in job.ranks.iter().flat_map(|rank| &rank.calls) {
        let sum = sums.entry(function).or_insert_with(|| nothing.clone());
        sum.count = sum.count.saturating_add(calls.count);
        sum.time_s += calls.time_s;
        sum.bytes = sum.bytes.zip(calls.bytes).and_then(|(sum, more)| sum.checked_add(more));
        sum.exact &= calls.exact;
        sum.at_least |= calls.at_least;
    }
    sums.into_iter().map(|(function, sum)| {
        let labels = [("function", function)];
        let mut group = vec![
            catalog::CALLS.at(&labels, sum.count as f64),
            catalog::SECONDS.at(&labels, sum.time_s),
            catalog::EXACT.at(&labels, sum.exact),
        ];
        group.extend(sum.bytes.map(|bytes| catalog::BYTES.at(&labels, bytes as f64)));
        group.extend(sum.at_least.then(|| catalog::LOWER_BOUND.at(&labels, true)));
        group
    })
}

fn histograms(ranks: &[RankTotals]) -> Vec<Reading> {
    let mut kinds: BTreeMap<&str, Vec<&KindHistograms>> = BTreeMap::new();
    for (kind, histograms) in ranks.iter().flat_map(|rank| &rank.histograms) {
        kinds.entry(kind).or_default().push(histograms);
    }
    let mut readings = Vec::new();
    for (kind, ranks) in kinds {
        let labels = [("kind", kind)];
        let durations = coarsen(Scale::Nanoseconds, ranks.iter().flat_map(|it| &it.duration_ns));
        let sizes = coarsen(Scale::Bytes, ranks.iter().flat_map(|it| &it.size_bytes));
        readings.extend(durations.map(|buckets| catalog::DURATIONS.at(&labels, buckets)));
        readings.extend(sizes.map(|buckets| catalog::SIZES.at(&labels, buckets)));
    }
    readings
}

/// The series of an agent that freezes jobs.
pub fn of_sharing(totals: &SharingTotals) -> Vec<Reading> {
    let mut readings = vec![
        catalog::SWITCHES.at(&[], totals.switches as f64),
        catalog::PARKS.at(&[], totals.parks as f64),
        catalog::MISSED_DEADLINES.at(&[], totals.missed_deadlines as f64),
    ];
    let latency = coarsen(Scale::Nanoseconds, totals.switch_latency_ns.iter());
    readings.extend(latency.map(|buckets| catalog::SWITCH_LATENCY.at(&[], buckets)));
    readings
}

fn coarsen<'a>(scale: Scale, buckets: impl Iterator<Item = &'a Bucket>) -> Option<Value> {
    let mut counts = vec![0_u64; scale.limits().len() + 1];
    for bucket in buckets {
        let count = &mut counts[scale.limits().partition_point(|&limit| limit < bucket.below)];
        *count = count.saturating_add(bucket.count);
    }
    counts.iter().any(|&count| count > 0).then_some(Value::Buckets(counts))
}

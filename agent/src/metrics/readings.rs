//! A job's series, summed over its ranks.

use std::collections::BTreeMap;

use lockstep_model::{
    Bucket, Efficiency, FunctionSum, JobSummary, JobTotals, KindHistograms, RankTotals,
    SharingTotals,
};

use super::catalog;
use super::series::{Reading, Scale, Value};

/// Users choose their programs' names, and Prometheus has to store them.
const LONGEST_PROGRAM: usize = 128;

/// Readings that are exported together or not at all, such as an estimate and the flag that says
/// that it is one.
pub type Group = Vec<Reading>;

/// The job's readings, the most important first.
pub fn of_job(job: &JobTotals, summary: &JobSummary, user: &str) -> Vec<Group> {
    let mut groups = vec![overview(job, summary, user)];
    // By name, so that a limit leaves out the same functions at every scrape.
    let mut functions: Vec<_> = summary.functions.iter().collect();
    functions.sort_by_key(|function| &function.name);
    groups.extend(functions.into_iter().map(of_function));
    groups.extend(histograms(&job.ranks).into_iter().map(|reading| vec![reading]));
    groups
}

fn overview(job: &JobTotals, summary: &JobSummary, user: &str) -> Group {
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

    for (phase, &ranks) in &summary.phases {
        group.push(catalog::RANKS.at(&[("phase", phase.name())], ranks));
    }
    group.extend([
        catalog::PARTIAL_RANKS.at(&[], summary.partial_ranks),
        catalog::JOB_WALL.at(&[], summary.time.wall_s),
        catalog::JOB_MPI.at(&[], summary.time.mpi_s),
        catalog::JOB_FROZEN.at(&[], summary.time.frozen_s),
        catalog::JOB_STALLED.at(&[], summary.stalled_s),
        catalog::JOB_EXACT.at(&[], summary.accuracy.is_exact()),
    ]);
    for (kind, ratio) in summary.efficiency.iter().flat_map(Efficiency::by_name) {
        group.push(catalog::EFFICIENCY.at(&[("kind", kind)], ratio));
    }
    group.extend(summary.overhead.map(|overhead| catalog::OVERHEAD.at(&[], overhead)));
    group
}

fn of_function(FunctionSum { name, calls, .. }: &FunctionSum) -> Group {
    let labels = [("function", name.as_str())];
    let mut group = vec![
        catalog::CALLS.at(&labels, calls.count as f64),
        catalog::SECONDS.at(&labels, calls.time_s),
        catalog::EXACT.at(&labels, calls.count_accuracy.is_exact()),
    ];
    group.extend(calls.bytes.map(|bytes| catalog::BYTES.at(&labels, bytes as f64)));
    if !calls.count_accuracy.is_complete() {
        group.push(catalog::LOWER_BOUND.at(&labels, true));
    }
    group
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

//! The controller's metrics. `docs/metrics.md` describes them.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::{Bucket, JobState, NodeState, WaitReason};
use lockstep_sched::cluster::Cluster;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounterVec, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};

/// The most jobs that get series of their own.
const MAX_JOBS: usize = 5000;
/// No node switches more often between two beats, whatever it says.
const MAX_SWITCHES: u64 = 10_000;

const LIVE: [JobState; 6] = [
    JobState::Pending,
    JobState::Starting,
    JobState::Running,
    JobState::Suspended,
    JobState::Observed,
    JobState::Completing,
];
const FINAL: [JobState; 5] = [
    JobState::Completed,
    JobState::Failed,
    JobState::Cancelled,
    JobState::Timeout,
    JobState::Ended,
];

/// Those that count events. The rest are read from the cluster at each scrape.
pub struct Metrics {
    waits: Histogram,
    skew: Histogram,
    ends: IntCounterVec,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let histogram = |name, help, buckets| {
            Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets))
        };
        let ends = IntCounterVec::new(
            Opts::new("lockstep_jobs_ended_total", "Jobs that have ended, by how."),
            &["state"],
        )?;
        FINAL.iter().for_each(|state| _ = ends.with_label_values(&[state.name()]));
        Ok(Self {
            waits: histogram(
                "lockstep_queue_wait_seconds",
                "From a job's submission to its start.",
                exponential_buckets(0.1, 4.0, 12)?,
            )?,
            skew: histogram(
                "lockstep_switch_skew_seconds",
                "The most by which a node's switch was off the plan: its lateness and its clock's error.",
                exponential_buckets(0.000_125, 2.0, 10)?,
            )?,
            ends,
        })
    }

    pub fn count_start(&self, waited_s: f64) {
        self.waits.observe(waited_s);
    }

    pub fn count_end(&self, state: JobState) {
        self.ends.with_label_values(&[state.name()]).inc();
    }

    pub fn count_switches(&self, lateness: &[Bucket], clock_error: Option<Duration>) {
        let Some(clock_error) = clock_error else { return };
        for &Bucket { below, count } in lateness {
            let skew = Duration::from_nanos(below).saturating_add(clock_error).as_secs_f64();
            (0..count.min(MAX_SWITCHES)).for_each(|_| self.skew.observe(skew));
        }
    }

    pub fn render(&self, cluster: &Cluster, is_store_healthy: bool) -> Result<String> {
        let registry = Registry::new();
        registry.register(Box::new(self.waits.clone()))?;
        registry.register(Box::new(self.skew.clone()))?;
        registry.register(Box::new(self.ends.clone()))?;
        let gauge = |name: &str, labels: &[&str], help: &str| -> Result<_> {
            let family = GaugeVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(family.clone()))?;
            Ok(move |labels: &[&str], value: f64| family.with_label_values(labels).add(value))
        };
        gauge("lockstep_store_healthy", &[], "0 while the controller cannot write its state.")?(
            &[],
            is_store_healthy.into(),
        );

        let jobs = gauge("lockstep_queue_jobs", &["state"], "Jobs that have not ended, by state.")?;
        let waiting =
            gauge("lockstep_queue_waiting_jobs", &["reason"], "Pending jobs, by why they wait.")?;
        let mut waits: BTreeMap<WaitReason, f64> = WaitReason::ALL.map(|wait| (wait, 0.0)).into();
        cluster
            .queued()
            .filter_map(|job| job.wait())
            .for_each(|wait| *waits.entry(wait).or_default() += 1.0);
        waits.iter().for_each(|(wait, &count)| waiting(&[wait.name()], count));
        LIVE.iter().for_each(|state| jobs(&[state.name()], 0.0));
        jobs(&[JobState::Pending.name()], waits.values().sum());
        cluster.placed().for_each(|job| jobs(&[job.state().name()], 1.0));

        let cores = gauge("lockstep_cluster_cores", &[], "The cores of the nodes that are up.")?;
        let busy = gauge("lockstep_cluster_busy_cores", &[], "Those of them that have a job.")?;
        let up = gauge("lockstep_node_up", &["node"], "1 while the node's agent is connected.")?;
        let drained = gauge("lockstep_node_drained", &["node"], "1 if the node has been drained.")?;
        let clock = gauge(
            "lockstep_node_clock_error_seconds",
            &["node"],
            "The most by which the node's slices can be off.",
        )?;
        [&cores, &busy].into_iter().for_each(|total| total(&[], 0.0));
        for node in cluster.nodes() {
            up(&[&node.name], (node.state == NodeState::Up).into());
            drained(&[&node.name], node.drained.into());
            node.clock_error_s.into_iter().for_each(|error| clock(&[&node.name], error));
            if node.state == NodeState::Up {
                cores(&[], node.cores.into());
                busy(&[], node.busy_cores.into());
            }
        }

        let efficiency = gauge(
            "lockstep_cluster_job_efficiency_ratio",
            &["job_id", "kind"],
            "The POP efficiencies of a job's ranks on all nodes.",
        )?;
        let exact = gauge(
            "lockstep_cluster_job_exact",
            &["job_id"],
            "1 if those are of all its ranks, and not estimated.",
        )?;
        for job in cluster.placed().take(MAX_JOBS) {
            let (id, progress) = (job.id.to_string(), job.progress());
            let Some(of_job) = progress.efficiency() else { continue };
            efficiency(&[&id, "parallel"], of_job.parallel);
            efficiency(&[&id, "load_balance"], of_job.load_balance);
            efficiency(&[&id, "communication"], of_job.communication);
            exact(&[&id], progress.is_exact().into());
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

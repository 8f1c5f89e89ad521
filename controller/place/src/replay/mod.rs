//! Replays a job log on a topology, first come first served.

mod logged_nodes;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroU64;

use serde::Serialize;

use self::logged_nodes::{LoggedNodes, sharing_a_node};
use crate::allocate::{Algorithm, Allocator, NodeAllocation, NodeRequest};
use crate::occupancy::{NodeUse, Occupancy};
use crate::profile::{CommClass, CommPattern, CommProfile};
use crate::topology::{NodeId, Topology};
use crate::workload::WorkloadRecord;

/// In a log without classes, one job in this many is a compute job.
const COMPUTE_EVERY: usize = 5;
/// The share of such a compute job's time that is spent communicating, as in the logs of Mishra,
/// Agrawal and Malakar.
const COMPUTE_SHARE: f64 = 0.1;

/// How a log's records become jobs.
#[derive(Clone, Copy, Debug)]
pub struct ReplayRules {
    /// The pattern of every job.
    pub pattern: CommPattern,
    /// A job's node count is its logged size divided by this, rounded down, and at least 1.
    pub divisor: NonZeroU64,
    /// Keep only the first this many jobs that can run.
    pub limit: Option<usize>,
    /// The share of a comm job's time that is spent communicating, where the log does not say.
    pub comm_share: f64,
}

/// A job to replay.
#[derive(Clone, Debug)]
pub struct ReplayJob<'a> {
    /// The job's line in the log.
    pub record: &'a WorkloadRecord,
    /// The nodes and profile that the job asks for.
    pub request: NodeRequest,
    comm_share: f64,
    logged: Option<LoggedNodes>,
}

impl ReplayJob<'_> {
    /// Whether the job counts in the mean cost.
    pub fn is_scored(&self) -> bool {
        self.request.profile.class == CommClass::Comm && self.request.nodes >= 2
    }

    /// The run time by the model of Mishra, Agrawal and Malakar: the time spent communicating
    /// scales with the cost.
    fn run_time_at(&self, cost: f64, default_cost: f64) -> f64 {
        if default_cost == 0.0 {
            return self.record.run_time;
        }
        let share = self.comm_share;
        (self.record.run_time * (1.0 - share + share * cost / default_cost)).round()
    }
}

/// What happened to one job in a replay. Times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplayOutcome {
    /// When the job started.
    pub start: f64,
    /// How long the job ran.
    pub run_time: f64,
    /// The cost of the job's layout when it started.
    pub cost: f64,
}

/// The times of a whole replay, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ReplayTimes {
    /// The sum of the jobs' run times.
    pub run_time_s: f64,
    /// The sum of the jobs' times in the queue.
    pub wait_s: f64,
    /// From the first submission to the last end.
    pub makespan_s: f64,
    /// The share of all node time within the makespan that jobs used.
    pub utilisation: f64,
}

/// A job log, prepared for replay on one topology.
#[derive(Clone, Debug)]
pub struct Replay<'a> {
    topology: &'a Topology,
    /// The jobs that are kept, in the log's order.
    pub jobs: Vec<ReplayJob<'a>>,
    /// The number of records skipped for lack of a positive size and run time.
    pub unusable: usize,
    /// The number of records skipped because they are larger than the cluster.
    pub too_large: usize,
    /// The number of records skipped because the log has them on nodes that the topology lacks.
    pub elsewhere: usize,
    /// The number of one-node jobs skipped because another job was on their node.
    pub sharing: usize,
    /// Whether the jobs' sizes are divided, so that the log's nodes cannot be theirs.
    pub is_divided: bool,
}

impl<'a> Replay<'a> {
    /// Picks the jobs of `log` that can run on `topology`.
    pub fn new(topology: &'a Topology, log: &'a [WorkloadRecord], rules: ReplayRules) -> Self {
        let largest = Occupancy::idle(topology).largest_fit();
        let (jobs, unusable, too_large, elsewhere, sharing) = Default::default();
        let is_divided = rules.divisor.get() > 1;
        let mut replay =
            Self { topology, jobs, unusable, too_large, elsewhere, sharing, is_divided };
        let nodes_of = |record| (!is_divided).then(|| LoggedNodes::of(topology, record))?;
        let all_logged = Vec::from_iter(log.iter().map(nodes_of));
        let has_logged_nodes = all_logged.iter().any(Option::is_some);
        let sharing = sharing_a_node(topology, log, &all_logged);
        for (index, (record, logged)) in log.iter().zip(all_logged).enumerate() {
            let nodes = u32::try_from((record.size / rules.divisor).max(1)).unwrap_or(u32::MAX);
            if Some(replay.jobs.len()) == rules.limit {
                break;
            } else if !record.is_usable() {
                replay.unusable += 1;
            } else if has_logged_nodes && logged.is_none() {
                replay.elsewhere += 1;
            } else if sharing.contains(&index) {
                replay.sharing += 1;
            } else if nodes > largest {
                replay.too_large += 1;
            } else {
                let (class, comm_share) =
                    record.communication.unwrap_or(match (replay.jobs.len() + 1) % COMPUTE_EVERY {
                        0 => (CommClass::Compute, COMPUTE_SHARE),
                        _ => (CommClass::Comm, rules.comm_share),
                    });
                let request =
                    NodeRequest { nodes, profile: CommProfile { class, pattern: rules.pattern } };
                replay.jobs.push(ReplayJob { record, request, comm_share, logged });
            }
        }
        replay
    }

    /// The number of jobs listed after a job that was submitted later. Jobs start in the log's
    /// order, so these have to wait for it.
    pub fn out_of_order(&self) -> usize {
        let mut latest = f64::NEG_INFINITY;
        let is_late = |job: &&ReplayJob| {
            latest = latest.max(job.record.submit);
            job.record.submit < latest
        };
        self.jobs.iter().filter(is_late).count()
    }

    /// Replays with each job's logged run time. Calls `started` as each job starts. If the log has
    /// the jobs' nodes, they start when they really did, so that the costs compare with theirs.
    pub fn as_logged(
        &self,
        algorithm: Algorithm,
        mut started: impl FnMut(usize, &NodeAllocation),
    ) -> Vec<ReplayOutcome> {
        let release =
            |job: &ReplayJob| job.logged.as_ref().map_or(job.record.submit, |it| it.start);
        self.run(algorithm, self.by_logged_start(), release, |index, given| {
            started(index, given);
            self.jobs[index].record.run_time
        })
    }

    /// Replays with run times scaled by each job's cost, which also shifts later jobs. `baseline`
    /// is the replay [as logged](Self::as_logged) under [`Algorithm::Default`].
    pub fn as_modelled(
        &self,
        algorithm: Algorithm,
        baseline: &[ReplayOutcome],
        mut started: impl FnMut(),
    ) -> Vec<ReplayOutcome> {
        self.run(
            algorithm,
            0..self.jobs.len(),
            |job| job.record.submit,
            |index, given| {
                started();
                self.jobs[index].run_time_at(given.cost, baseline[index].cost)
            },
        )
    }

    /// The mean cost of the [scored](ReplayJob::is_scored) jobs, if there are any.
    pub fn mean_cost(&self, outcomes: &[ReplayOutcome]) -> Option<f64> {
        let scored = self.jobs.iter().zip(outcomes).filter(|(job, _)| job.is_scored());
        let costs: Vec<f64> = scored.map(|(_, outcome)| outcome.cost).collect();
        (!costs.is_empty()).then(|| costs.iter().sum::<f64>() / costs.len() as f64)
    }

    /// Sums up the times of a replay.
    pub fn times(&self, outcomes: &[ReplayOutcome]) -> ReplayTimes {
        let (mut run_time_s, mut wait_s, mut held) = (0.0, 0.0, 0.0);
        let (mut first, mut last) = (f64::INFINITY, f64::NEG_INFINITY);
        for (job, outcome) in self.jobs.iter().zip(outcomes) {
            run_time_s += outcome.run_time;
            wait_s += outcome.start - job.record.submit;
            held += outcome.run_time * f64::from(job.request.nodes);
            first = first.min(job.record.submit);
            last = last.max(outcome.start + outcome.run_time);
        }
        let makespan_s = (last - first).max(0.0);
        let offered = makespan_s * self.topology.nodes().len() as f64;
        let utilisation = if offered > 0.0 { held / offered } else { 0.0 };
        ReplayTimes { run_time_s, wait_s, makespan_s, utilisation }
    }

    /// Starts the jobs in this `order`, none before its `release`.
    fn run(
        &self,
        algorithm: Algorithm,
        order: impl IntoIterator<Item = usize>,
        release: impl Fn(&ReplayJob) -> f64,
        mut run_time: impl FnMut(usize, &NodeAllocation) -> f64,
    ) -> Vec<ReplayOutcome> {
        let mut cluster = Occupancy::idle(self.topology);
        let mut running: BinaryHeap<Reverse<(Millis, u64, Vec<NodeId>)>> = BinaryHeap::new();
        let mut allocator = Allocator::new(self.topology, algorithm);
        let mut now = Millis::MIN;
        let mut outcomes = vec![ReplayOutcome::default(); self.jobs.len()];
        for index in order {
            let job = &self.jobs[index];
            now = now.max(millis(release(job)));
            while let Some(Reverse((end, ended, nodes))) = running.peek() {
                if *end > now && cluster.largest_fit() >= job.request.nodes {
                    break;
                }
                now = now.max(*end);
                cluster.set(nodes.iter().copied(), NodeUse::Free);
                allocator.end(*ended);
                running.pop();
            }
            let given = allocator
                .start(index as u64, job.request, &cluster)
                .expect("a job that is kept fits once the others have ended");
            let run_time = run_time(index, &given);
            outcomes[index] = ReplayOutcome { start: now as f64 / 1e3, run_time, cost: given.cost };
            cluster.set(given.nodes.iter().copied(), job.request.profile.class.into());
            running.push(Reverse((
                now.saturating_add(millis(run_time)),
                index as u64,
                given.nodes,
            )));
        }
        outcomes
    }
}

/// The replay's clock, in milliseconds. Integers make ties between events exact.
type Millis = i64;

fn millis(seconds: f64) -> Millis {
    (seconds * 1e3).round() as Millis
}

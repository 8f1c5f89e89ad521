//! The cluster's state, and the small updates that keep its indexes in step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use lockstep_model::{ClusterOrder, JobId, JobResult, Time};

use super::capacity::NodeCapacity;
use super::job::ClusterJob;
use super::node::{ClusterNode, NodeConnection, NodeIndex, NodeRecord};
use super::sharing::SharedCores;
use crate::policy::Policy;

/// How long a node gets no new jobs after it failed to prepare one.
const COOLDOWN: Duration = Duration::from_secs(5);

/// How a cluster is run.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// How jobs share cores.
    pub policy: Policy,
    /// The length of a job's turn.
    pub slice: Duration,
    /// The most jobs on one core, up to [`MAX_SHARING`](super::MAX_SHARING).
    pub share: u16,
    /// For how long a node may be out of reach before its jobs are given up.
    pub node_timeout: Duration,
    /// The most jobs that may wait. One ordinary user may have half of them.
    pub max_queued: usize,
    /// Whether external jobs are adopted automatically, unless they belong to a batch system.
    pub adopts: bool,
    /// The controller's own user, who may do anything that root may.
    pub operator: u32,
}

/// The state that is loaded from the store at start-up.
#[derive(Debug, Default)]
pub struct StoredState {
    /// The store's random id, chosen when the store was created.
    pub cluster: u64,
    /// The highest id ever given out.
    pub last_id: u64,
    /// Every node.
    pub nodes: Vec<NodeRecord>,
    /// The jobs that have not ended.
    pub jobs: Vec<ClusterJob>,
}

/// The changes that must be written to the store, in one transaction.
pub struct Changes<'a> {
    /// The highest id ever given out.
    pub last_id: u64,
    /// New and changed jobs.
    pub jobs: Vec<&'a ClusterJob>,
    /// New and changed nodes.
    pub nodes: Vec<&'a NodeRecord>,
    /// The names of nodes that have been removed.
    pub removed_nodes: Vec<&'a str>,
    /// New results, each with the job's attempt and the node's name.
    pub results: &'a [(u32, String, JobResult)],
}

/// What the driver must do.
#[derive(Debug, PartialEq)]
pub enum ClusterEffect {
    /// Send an order, if the node is connected.
    Order(NodeIndex, ClusterOrder),
    /// Load the job's script from the store, and send each node its launch request.
    Prepare(JobId),
    /// A job has started, after waiting this many seconds.
    Started(JobId, f64),
    /// Log a warning for the administrator.
    Warn(String),
}

#[derive(Default)]
pub(super) struct Unsaved {
    pub(super) jobs: BTreeSet<JobId>,
    pub(super) nodes: BTreeSet<NodeIndex>,
    pub(super) results: Vec<(u32, String, JobResult)>,
    /// Orders that may be sent only after the changes above are on disk.
    pub(super) orders: Vec<(NodeIndex, ClusterOrder)>,
}

/// The state of a whole cluster.
pub struct Cluster {
    pub(super) settings: ClusterSettings,
    pub(super) id: u64,
    pub(super) last_id: u64,
    pub(super) now: Time,
    pub(super) unix_s: f64,
    pub(super) last_tick: Option<Time>,
    /// The jobs that have not ended, and those whose end has not been saved yet.
    pub(super) jobs: BTreeMap<JobId, Box<ClusterJob>>,
    pub(super) queue: BTreeSet<(Reverse<i32>, JobId)>,
    /// For each uid, the number of its queued jobs and their size in bytes.
    pub(super) queued_by_user: HashMap<u32, (usize, usize)>,
    /// The jobs that have been given nodes.
    pub(super) placed: BTreeSet<JobId>,
    /// The ids of external jobs, by uid and the launch's key, which is the same on all its nodes.
    pub(super) external_ids: HashMap<(u32, String), JobId>,
    pub(super) nodes: Vec<ClusterNode>,
    pub(super) capacities: Vec<NodeCapacity>,
    pub(super) names: HashMap<String, NodeIndex>,
    pub(super) sharing: SharedCores,
    pub(super) needs_scheduling: bool,
    pub(super) unsaved: Unsaved,
    pub(super) effects: Vec<ClusterEffect>,
}

impl Cluster {
    /// The cluster's settings.
    pub fn settings(&self) -> &ClusterSettings {
        &self.settings
    }

    /// Sets the current time, both on the monotonic clock that plans use and in Unix seconds.
    pub fn set_time(&mut self, now: Time, unix_s: f64) {
        (self.now, self.unix_s) = (now, unix_s);
    }

    /// A job that has not ended.
    pub fn job(&self, id: JobId) -> Option<&ClusterJob> {
        self.jobs.get(&id).map(Box::as_ref)
    }

    /// The jobs that are on nodes.
    pub fn placed(&self) -> impl Iterator<Item = &ClusterJob> {
        self.placed.iter().filter_map(|&id| self.job(id))
    }

    /// The queued jobs, highest priority first.
    pub fn queued(&self) -> impl Iterator<Item = &ClusterJob> {
        self.queue.iter().filter_map(|&(_, id)| self.job(id))
    }

    pub(super) fn order(&mut self, node: NodeIndex, order: ClusterOrder) {
        self.effects.push(ClusterEffect::Order(node, order));
    }

    /// Borrows a job for a change that must be saved.
    pub(super) fn change(&mut self, id: JobId) -> Option<&mut ClusterJob> {
        let job = self.jobs.get_mut(&id)?;
        self.unsaved.jobs.insert(id);
        Some(job)
    }

    pub(super) fn add_job(&mut self, make: impl FnOnce(JobId, f64) -> ClusterJob) -> JobId {
        self.last_id += 1;
        let id = JobId(self.last_id);
        self.jobs.insert(id, make(id, self.unix_s).into());
        self.unsaved.jobs.insert(id);
        id
    }

    pub(super) fn enqueue(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        self.queue.insert((Reverse(job.submission.priority), id));
        let (count, bytes) = self.queued_by_user.entry(job.user.uid).or_default();
        (*count, *bytes) = (*count + 1, *bytes + job.bytes);
        self.needs_scheduling = true;
    }

    pub(super) fn dequeue(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if self.queue.remove(&(Reverse(job.submission.priority), id)) {
            let (count, bytes) = self.queued_by_user.entry(job.user.uid).or_default();
            (*count, *bytes) = (*count - 1, *bytes - job.bytes);
            self.needs_scheduling = true;
        }
    }

    /// A node's stored record.
    pub fn node(&self, index: NodeIndex) -> &NodeRecord {
        &self.nodes[index].record
    }

    /// The name of the node at each index, removed nodes included.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.record.name.as_str())
    }

    pub(super) fn add_node(&mut self, record: NodeRecord) -> NodeIndex {
        let index = self.nodes.len();
        self.names.insert(record.name.clone(), index);
        let (jobs, unexpected_jobs, cooldown, heartbeats, clock_error) = Default::default();
        self.nodes.push(ClusterNode {
            record,
            connection: NodeConnection::Absent(Duration::ZERO),
            jobs,
            unexpected_jobs,
            cooldown,
            heartbeats,
            clock_error,
        });
        self.capacities.push(NodeCapacity::default());
        self.refresh(index);
        index
    }

    /// Recomputes a node's free capacity from its jobs and its state.
    pub(super) fn refresh(&mut self, index: NodeIndex) {
        let node = &self.nodes[index];
        let mut capacity = NodeCapacity::new(&node.record, self.settings.share);
        for job in node.jobs.iter().map(|id| &self.jobs[id]).filter(|job| job.occupies()) {
            for part in job.live_parts().filter(|part| part.index == index) {
                capacity.take(part, job.is_alone());
            }
        }
        capacity.open = node.unavailable_reason().is_none();
        (self.capacities[index], self.needs_scheduling) = (capacity, true);
    }

    pub(super) fn cool_down(&mut self, index: NodeIndex, reason: &str) {
        self.warn(index, reason);
        self.nodes[index].cooldown = Some((COOLDOWN, reason.into()));
        self.refresh(index);
    }

    pub(super) fn warn(&mut self, index: NodeIndex, text: &str) {
        self.effects.push(ClusterEffect::Warn(format!("node {}: {text}", self.node(index).name)));
    }

    pub(super) fn live_nodes(&self, id: JobId) -> Vec<NodeIndex> {
        self.jobs[&id].live_parts().map(|part| part.index).collect()
    }
}

//! A cluster's controller: its nodes, its queue, and the life of each job.
//!
//! Whoever drives it keeps to this order, and so no job is lost or run twice:
//!
//! 1. [`set_time`](Cluster::set_time), then hand it what has happened.
//! 2. Write its [`changes`](Cluster::changes) to disk. Only if that worked, call
//!    [`saved`](Cluster::saved), which lets out the orders that depended on them, and
//!    [`schedule`](Cluster::schedule).
//! 3. Carry out its [`effects`](Cluster::effects).

mod backfill;
mod capacity;
mod commands;
mod external;
mod job;
mod lifecycle;
mod listing;
mod nodes;
mod sharing;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

pub use backfill::{NodeChoice, WaitReason};
pub use capacity::MAX_SHARING;
use capacity::Room;
pub use job::{ClusterJob, JobPart};
use job::{Origin, Phase};
use lockstep_model::{ClusterOrder, JobId, JobResult, Time};
use nodes::Node;
pub use nodes::{NodeIndex, NodeRecord};
use sharing::Sharing;

use crate::policy::{Policy, SliceError, check_slice};

/// How often [`Cluster::tick`] is due.
pub const TICK: Duration = Duration::from_millis(100);

/// A controller that stood still for longer holds the rest against neither nodes nor jobs.
const MAX_TICK: Duration = Duration::from_secs(1);

/// How a cluster is run.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// How jobs share cores.
    pub policy: Policy,
    /// The length of a job's turn.
    pub slice: Duration,
    /// The most jobs on one core, up to [`MAX_SHARING`].
    pub share: u16,
    /// For how long a node may be out of reach before its jobs are given up.
    pub node_timeout: Duration,
    /// The most jobs that may wait. One ordinary user may have half of them.
    pub max_queued: usize,
    /// Whether jobs that something else started, other than a batch system, are adopted unasked.
    pub adopts: bool,
    /// The user who, like root, may do anything.
    pub operator: u32,
}

/// What a store holds.
#[derive(Debug, Default)]
pub struct StoredState {
    /// Random, and made with the store.
    pub cluster: u64,
    /// The highest id ever given out.
    pub last_id: u64,
    /// Every node.
    pub nodes: Vec<NodeRecord>,
    /// The jobs that have not ended.
    pub jobs: Vec<ClusterJob>,
}

/// What has to be written to the store, all or nothing.
pub struct Changes<'a> {
    /// The highest id ever given out.
    pub last_id: u64,
    /// New and changed jobs.
    pub jobs: Vec<&'a ClusterJob>,
    /// New and changed nodes.
    pub nodes: Vec<&'a NodeRecord>,
    /// The names of nodes that have been removed.
    pub removed_nodes: Vec<&'a str>,
    /// What nodes observed, each with the job's attempt and the node's name.
    pub results: &'a [(u32, String, JobResult)],
}

/// What the driver must do.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Send an order, if the node is connected.
    Order(NodeIndex, ClusterOrder),
    /// Fetch the job's script, and send its [`grants`](Cluster::grants).
    Prepare(JobId),
    /// A job has started, after waiting this many seconds.
    Started(JobId, f64),
    /// Tell the administrator.
    Warn(String),
}

#[derive(Default)]
struct Unsaved {
    jobs: BTreeSet<JobId>,
    nodes: BTreeSet<NodeIndex>,
    results: Vec<(u32, String, JobResult)>,
    /// They go out once the rest is saved.
    orders: Vec<(NodeIndex, ClusterOrder)>,
}

/// The state machine.
pub struct Cluster {
    settings: ClusterSettings,
    id: u64,
    last_id: u64,
    now: Time,
    unix_s: f64,
    last_tick: Option<Time>,
    /// Those that have not ended, or whose end has not been saved.
    jobs: BTreeMap<JobId, Box<ClusterJob>>,
    queue: BTreeSet<(Reverse<i32>, JobId)>,
    /// How many jobs, and how many bytes.
    queued_by_user: HashMap<u32, (usize, usize)>,
    /// Those that have parts.
    placed: BTreeSet<JobId>,
    /// By user and the key that their nodes agree on.
    found: HashMap<(u32, String), JobId>,
    nodes: Vec<Node>,
    rooms: Vec<Room>,
    names: HashMap<String, NodeIndex>,
    sharing: Sharing,
    wants_pass: bool,
    unsaved: Unsaved,
    effects: Vec<Effect>,
}

impl Cluster {
    /// Takes up where `stored` left off. Running jobs are taken to run on until their nodes say.
    pub fn new(mut settings: ClusterSettings, stored: StoredState) -> Result<Self, SliceError> {
        let most = if settings.policy == Policy::Serial { 1 } else { MAX_SHARING };
        settings.share = settings.share.clamp(1, most);
        check_slice(settings.slice, settings.share.into())?;
        let mut cluster = Self {
            sharing: Sharing::new(settings.policy, settings.slice),
            settings,
            id: stored.cluster,
            last_id: stored.last_id,
            now: Time::default(),
            unix_s: 0.0,
            last_tick: None,
            jobs: BTreeMap::new(),
            queue: BTreeSet::new(),
            queued_by_user: HashMap::new(),
            placed: BTreeSet::new(),
            found: HashMap::new(),
            nodes: Vec::new(),
            rooms: Vec::new(),
            names: HashMap::new(),
            wants_pass: true,
            unsaved: Unsaved::default(),
            effects: Vec::new(),
        };
        stored.nodes.into_iter().for_each(|record| _ = cluster.add_node(record));
        stored.jobs.into_iter().for_each(|job| cluster.restore(job));
        Ok(cluster)
    }

    /// How it is run.
    pub fn settings(&self) -> &ClusterSettings {
        &self.settings
    }

    /// Sets the time, on the clock of plans and in seconds since 1970.
    pub fn set_time(&mut self, now: Time, unix_s: f64) {
        (self.now, self.unix_s) = (now, unix_s);
    }

    /// Renews leases, and acts on what has run out of time.
    pub fn tick(&mut self) {
        let last = self.last_tick.replace(self.now).unwrap_or(self.now);
        let elapsed = self.now.since(last).min(MAX_TICK);
        self.sharing.renew(self.now);
        self.age_nodes(elapsed);
        self.age_jobs(elapsed);
    }

    /// `None` if the store is up to date.
    pub fn changes(&self) -> Option<Changes<'_>> {
        let Unsaved { jobs, nodes, results, .. } = &self.unsaved;
        let nodes_that = |are_removed| {
            let changed = nodes.iter().map(|&node| &self.nodes[node]);
            changed.filter(move |node| node.is_removed() == are_removed).map(|node| &node.record)
        };
        (!jobs.is_empty() || !nodes.is_empty() || !results.is_empty()).then(|| Changes {
            last_id: self.last_id,
            jobs: jobs.iter().filter_map(|&id| self.job(id)).collect(),
            nodes: nodes_that(false).collect(),
            removed_nodes: nodes_that(true).map(|record| record.name.as_str()).collect(),
            results,
        })
    }

    /// The store is up to date. Returns the jobs that have ended, which only it knows from now on.
    pub fn saved(&mut self) -> Vec<ClusterJob> {
        let Unsaved { jobs, orders, .. } = std::mem::take(&mut self.unsaved);
        self.effects.extend(orders.into_iter().map(|(node, order)| Effect::Order(node, order)));
        let over: Vec<JobId> = jobs
            .into_iter()
            .filter(|&id| self.job(id).is_some_and(|job| job.phase == Phase::Over))
            .collect();
        over.into_iter().filter_map(|id| self.jobs.remove(&id)).map(|job| *job).collect()
    }

    /// What there is to do, in order.
    pub fn effects(&mut self) -> Vec<Effect> {
        for node in self.sharing.take_stale() {
            let mut plans = self.sharing.plans_of(node);
            let jobs = self.nodes[node].jobs.iter().copied();
            plans.suspended = jobs.filter(|id| self.jobs[id].suspended).collect();
            if self.nodes[node].is_up() {
                self.order(node, ClusterOrder::Plans(plans));
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// A job that has not ended.
    pub fn job(&self, id: JobId) -> Option<&ClusterJob> {
        self.jobs.get(&id).map(Box::as_ref)
    }

    /// The jobs that are on nodes.
    pub fn placed(&self) -> impl Iterator<Item = &ClusterJob> {
        self.placed.iter().filter_map(|&id| self.job(id))
    }

    /// The jobs that wait, in their order.
    pub fn queued(&self) -> impl Iterator<Item = &ClusterJob> {
        self.queue.iter().filter_map(|&(_, id)| self.job(id))
    }

    fn order(&mut self, node: NodeIndex, order: ClusterOrder) {
        self.effects.push(Effect::Order(node, order));
    }

    /// For a change that must be saved.
    fn change(&mut self, id: JobId) -> Option<&mut ClusterJob> {
        let job = self.jobs.get_mut(&id)?;
        self.unsaved.jobs.insert(id);
        Some(job)
    }

    fn add_job(&mut self, make: impl FnOnce(JobId, f64) -> ClusterJob) -> JobId {
        self.last_id += 1;
        let id = JobId(self.last_id);
        self.jobs.insert(id, make(id, self.unix_s).into());
        self.unsaved.jobs.insert(id);
        id
    }

    fn enqueue(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        self.queue.insert((Reverse(job.submission.priority), id));
        let (count, bytes) = self.queued_by_user.entry(job.user.uid).or_default();
        (*count, *bytes) = (*count + 1, *bytes + job.bytes);
        self.wants_pass = true;
    }

    fn dequeue(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if self.queue.remove(&(Reverse(job.submission.priority), id)) {
            let (count, bytes) = self.queued_by_user.entry(job.user.uid).or_default();
            (*count, *bytes) = (*count - 1, *bytes - job.bytes);
            self.wants_pass = true;
        }
    }

    fn restore(&mut self, mut job: ClusterJob) {
        let id = job.id;
        for part in &mut job.parts {
            let unknown = || NodeRecord { name: part.node.clone(), ..NodeRecord::default() };
            part.index =
                self.names.get(&part.node).copied().unwrap_or_else(|| self.add_node(unknown()));
        }
        if let Origin::Found { key: Some(key), .. } = &job.origin {
            self.found.insert((job.user.uid, key.clone()), id);
        }
        let phase = job.phase;
        job.begun = phase == Phase::Running;
        self.jobs.insert(id, job.into());
        match phase {
            Phase::Queued => self.enqueue(id),
            // Its command never ran, and what its nodes prepared is cleared when they come back.
            Phase::Preparing => {
                self.jobs.entry(id).and_modify(|job| job.parts.clear());
                self.settle(id);
            }
            Phase::Running => self.place(id),
            Phase::Over => {}
        }
    }
}

//! The calls that the controller's main loop makes: start up, tick, save, and take the effects.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use lockstep_model::{ClusterOrder, JobId, Time};

use super::capacity::MAX_SHARING;
use super::job::{ClusterJob, JobPhase, JobSource};
use super::node::NodeRecord;
use super::sharing::SharedCores;
use super::state::{Changes, Cluster, ClusterEffect, ClusterSettings, StoredState, Unsaved};
use crate::policy::{Policy, SliceError, check_slice};

/// How often [`Cluster::tick`] is due.
pub const TICK: Duration = Duration::from_millis(100);

/// The most time that one tick charges to nodes and jobs. If the controller itself stalled for
/// longer, that must not time out its nodes or its jobs.
const MAX_TICK: Duration = Duration::from_secs(1);

impl Cluster {
    /// Resumes from `stored`. Running jobs are assumed to be running still, until their nodes connect.
    pub fn new(mut settings: ClusterSettings, stored: StoredState) -> Result<Self, SliceError> {
        let most = if settings.policy == Policy::Serial { 1 } else { MAX_SHARING };
        settings.share = settings.share.clamp(1, most);
        check_slice(settings.slice, settings.share.into())?;
        let mut cluster = Self {
            sharing: SharedCores::new(settings.policy, settings.slice),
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
            external_ids: HashMap::new(),
            nodes: Vec::new(),
            capacities: Vec::new(),
            names: HashMap::new(),
            needs_scheduling: true,
            unsaved: Unsaved::default(),
            effects: Vec::new(),
        };
        for record in stored.nodes {
            cluster.add_node(record);
        }
        for job in stored.jobs {
            cluster.restore(job);
        }
        Ok(cluster)
    }

    /// Renews leases, and enforces node timeouts, time limits and grace periods.
    pub fn tick(&mut self) {
        let last = self.last_tick.replace(self.now).unwrap_or(self.now);
        let elapsed = self.now.since(last).min(MAX_TICK);
        self.sharing.renew(self.now);
        self.age_nodes(elapsed);
        self.age_jobs(elapsed);
    }

    /// The changes that have not been saved. `None` if the store is up to date.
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

    /// Records that the changes are on disk. Removes and returns the jobs that have ended, which
    /// from now on exist only in the store.
    pub fn saved(&mut self) -> Vec<ClusterJob> {
        let Unsaved { jobs, orders, .. } = std::mem::take(&mut self.unsaved);
        self.effects
            .extend(orders.into_iter().map(|(node, order)| ClusterEffect::Order(node, order)));
        let over: Vec<JobId> = jobs
            .into_iter()
            .filter(|&id| self.job(id).is_some_and(|job| job.phase == JobPhase::Over))
            .collect();
        over.into_iter().filter_map(|id| self.jobs.remove(&id)).map(|job| *job).collect()
    }

    /// Takes the effects that the driver must carry out, in order.
    pub fn effects(&mut self) -> Vec<ClusterEffect> {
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

    fn restore(&mut self, mut job: ClusterJob) {
        let id = job.id;
        for part in &mut job.parts {
            let unknown = || NodeRecord { name: part.node.clone(), ..NodeRecord::default() };
            part.index =
                self.names.get(&part.node).copied().unwrap_or_else(|| self.add_node(unknown()));
        }
        if let JobSource::External { key: Some(key), .. } = &job.origin {
            self.external_ids.insert((job.user.uid, key.clone()), id);
        }
        let phase = job.phase;
        job.begun = phase == JobPhase::Running;
        self.jobs.insert(id, job.into());
        match phase {
            JobPhase::Queued => self.enqueue(id),
            // The command never ran, so queue the job again. Its keepers are killed when their
            // nodes reconnect.
            JobPhase::Preparing => {
                self.jobs.entry(id).and_modify(|job| job.parts.clear());
                self.finish_if_done(id);
            }
            JobPhase::Running => self.place(id),
            JobPhase::Over => {}
        }
    }
}

//! The supervisor's main loop for a node of a cluster. Its jobs are managed or external.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_model::{
    ClusterEvent, ClusterOrder, Hardware, Heartbeat, InventoryEntry, JobId, JobResult,
    LaunchRequest, Progress, SharingTotals, Unobserved,
};
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver};

use super::external;
use super::leader::Leader;
use super::lifecycle::{Wakeups, interval};
use super::managed::{self, ManagedJobs};
use super::state::{Supervisor, SupervisorInput};
use crate::keeper::KeeperOrder;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The most ranks of one job that a node reports, however often the job's script ran `mpirun`.
const MAX_REPORTED_RANKS: usize = 4096;

struct NodeSupervisor {
    supervisor: Supervisor<ClusterEvent>,
    managed: ManagedJobs,
    hardware: Hardware,
    /// The time slicer's totals at the last heartbeat.
    reported: SharingTotals,
    /// The jobs that have ended, until the controller has their results on disk.
    unacknowledged: BTreeMap<JobId, (JobResult, Leader)>,
}

/// Runs until the uplink closes its channels. Any jobs that remain then run on, thawed.
pub(crate) async fn run(
    mut supervisor: Supervisor<ClusterEvent>,
    mut managed: ManagedJobs,
    hardware: Hardware,
    inputs: UnboundedReceiver<SupervisorInput>,
    mut orders: Receiver<ClusterOrder>,
    controller: Sender<ClusterEvent>,
) {
    managed.take_over(&mut supervisor);
    let (reported, unacknowledged) = Default::default();
    let mut node = NodeSupervisor { supervisor, managed, hardware, reported, unacknowledged };
    let (mut wakeups, mut heartbeats) = (Wakeups::new(inputs), interval(HEARTBEAT_INTERVAL));
    while node.supervisor.flush(&controller).await {
        tokio::select! {
            order = orders.recv() => match order {
                Some(order) => node.handle_order(order),
                None => return,
            },
            Some(update) = node.managed.updates.recv() => node.supervisor.handle_keeper_update(update),
            _ = heartbeats.tick() => node.send_heartbeat(),
            ended = node.supervisor.step(&mut wakeups) => {
                if let Some((result, leader)) = ended {
                    node.report_end(result, leader);
                }
            }
        }
        node.supervisor.retire_ended_jobs(&wakeups);
    }
}

impl NodeSupervisor {
    fn handle_order(&mut self, order: ClusterOrder) {
        match order {
            ClusterOrder::Prepare(request) => self.prepare(*request),
            ClusterOrder::Begin(job, peers) => self.supervisor.begin(job, peers),
            ClusterOrder::Plans(plans) => self.supervisor.follow_plans(plans),
            ClusterOrder::Signal { job, signal } => self.supervisor.signal(job, signal, None),
            ClusterOrder::Kill(job) => self.supervisor.kill(job),
            ClusterOrder::Track { job, .. } if self.unacknowledged.contains_key(&job) => {}
            ClusterOrder::Track { job, local, adopted } => {
                self.supervisor.track(job, local, adopted);
            }
            ClusterOrder::Forget(job) => match self.unacknowledged.remove(&job) {
                Some((_, Leader::Keeper(keeper))) => keeper.tell(KeeperOrder::Dismiss),
                Some(_) => {}
                None => self.supervisor.untrack(job),
            },
            ClusterOrder::SendInventory => self.send_inventory(),
        }
    }

    fn prepare(&mut self, request: LaunchRequest) {
        let job = request.job;
        if self.supervisor.jobs.contains_key(&job) || self.unacknowledged.contains_key(&job) {
            let reason = format!("an earlier job {job} is still here");
            self.supervisor.emit(ClusterEvent::Refused(job, reason));
        } else if let Err(error) = self.managed.prepare(&mut self.supervisor, request) {
            self.supervisor.emit(ClusterEvent::Refused(job, error.to_string()));
        }
    }

    fn send_heartbeat(&mut self) {
        let totals = self.supervisor.totals.borrow().clone();
        let switches = totals.switches_since(&self.reported);
        self.reported = totals;
        let mut heartbeat = Heartbeat { switches, ..Heartbeat::default() };
        for view in self.supervisor.observer.live() {
            if let Some(job) = view.launched {
                heartbeat.jobs.insert(job, Progress::of(&view.totals));
            } else {
                heartbeat.external.extend(external::describe(&view, &self.hardware));
            }
        }
        self.supervisor.end_external_jobs(|job| !heartbeat.jobs.contains_key(&job));
        self.supervisor.emit(ClusterEvent::Heartbeat(heartbeat));
    }

    /// Sends a job's result, and keeps it until the controller acknowledges it with `Forget`.
    fn report_end(&mut self, mut result: JobResult, leader: Leader) {
        let totals = &mut result.totals;
        if let Some(first) = totals.ranks.get(MAX_REPORTED_RANKS) {
            let reason = format!(
                "it and later ranks are beyond the {MAX_REPORTED_RANKS} that a node reports"
            );
            totals.unobserved.push(Unobserved { pid: first.pid, cause: "limit".into(), reason });
            totals.ranks.truncate(MAX_REPORTED_RANKS);
        }
        if let Leader::Keeper(keeper) = &leader {
            managed::complete_result(&mut result, keeper);
        }
        self.supervisor.emit(ClusterEvent::Ended(result.clone().into()));
        self.unacknowledged.insert(result.job, (result, leader));
    }

    /// Lists every job on this node, and then repeats each unacknowledged result.
    fn send_inventory(&mut self) {
        let running = self.supervisor.jobs.iter().map(|(&id, job)| InventoryEntry {
            job: id,
            cluster: job.leader.cluster(),
            schedulable: job.schedulable,
            description: job.description(),
        });
        let ended = self.unacknowledged.values().map(|(result, leader)| InventoryEntry {
            job: result.job,
            cluster: leader.cluster(),
            schedulable: false,
            description: result.description,
        });
        let inventory = running.chain(ended).collect();
        self.supervisor.emit(ClusterEvent::JobInventory(inventory));
        for (result, _) in self.unacknowledged.values() {
            self.supervisor.emit(ClusterEvent::Ended(result.clone().into()));
        }
    }
}

//! Agents' connections: joining, leaving, their events, and the node timeout.

use std::time::Duration;

use lockstep_model::{ClusterEvent, ClusterOrder, Hello, InventoryEntry, JoinError, SharingEvent};

use super::job::{JobPhase, JobSource};
use super::node::{NodeConnection, NodeIndex, NodeRecord};
use super::state::Cluster;

impl Cluster {
    /// Admits an agent. Its new connection replaces any earlier connection of the same agent.
    pub fn join(&mut self, hello: Hello) -> Result<NodeIndex, JoinError> {
        hello.check()?;
        let Hello { name, hardware, identity, version, only_user, .. } = hello;
        let known = self.names.get(&name).copied();
        let index = known.unwrap_or_else(|| {
            self.add_node(NodeRecord { name: name.clone(), ..Default::default() })
        });
        let node = &self.nodes[index];
        if node.is_connected() && node.record.identity != identity {
            return Err(JoinError::NameTaken(name));
        }
        self.leave(index);
        let node = &mut self.nodes[index];
        let record = NodeRecord {
            name,
            hardware,
            identity,
            version,
            only_user,
            drained: node.record.drained.clone(),
        };
        if node.record != record {
            node.record = record;
            self.unsaved.nodes.insert(index);
        }
        node.connection =
            NodeConnection::Joining(if let NodeConnection::Absent(time) = node.connection {
                time
            } else {
                Duration::ZERO
            });
        node.heartbeats = 0;
        self.refresh(index);
        Ok(index)
    }

    /// Restarts the timeout of a node whose agent is alive but cannot join, because it speaks
    /// another protocol version. Its jobs are still running, and must survive a slow upgrade.
    pub fn postpone_timeout(&mut self, name: &str) {
        if let Some(&index) = self.names.get(name)
            && let NodeConnection::Absent(time) = &mut self.nodes[index].connection
        {
            *time = Duration::ZERO;
        }
    }

    /// Records that a node's connection is lost. Its jobs run on, and leave the time slices.
    pub fn leave(&mut self, index: NodeIndex) {
        let node = &mut self.nodes[index];
        node.connection = match node.connection {
            NodeConnection::Up => NodeConnection::Absent(Duration::ZERO),
            NodeConnection::Joining(time) => NodeConnection::Absent(time),
            NodeConnection::Absent(_) | NodeConnection::Down | NodeConnection::Removed => return,
        };
        node.clock_error = None;
        self.unsaved.orders.retain(|&(node, _)| node != index);
        for id in node.jobs.clone() {
            if self.jobs[&id].phase == JobPhase::Preparing {
                self.lose_part(id, index, "went out of reach");
            } else {
                self.update_part(id, index, |part| {
                    (part.schedulable, part.tracked) = (false, false)
                });
            }
        }
        self.refresh(index);
    }

    /// Handles an event from a connected node.
    pub fn handle_event(&mut self, index: NodeIndex, event: ClusterEvent) {
        match event {
            ClusterEvent::JobInventory(inventory) => self.reconcile(index, &inventory),
            _ if !self.nodes[index].is_up() => {}
            ClusterEvent::Prepared(job, address) => self.handle_prepared(job, index, address),
            ClusterEvent::Refused(job, reason) => {
                self.cool_down(index, &reason);
                self.lose_part(job, index, &format!("could not take it: {reason}"));
            }
            ClusterEvent::Begun(job) => {
                self.jobs.entry(job).and_modify(|job| job.begun = true);
            }
            ClusterEvent::Ended(result) => self.handle_result(index, *result),
            ClusterEvent::Heartbeat(heartbeat) => self.handle_heartbeat(index, heartbeat),
            ClusterEvent::Sharing(event) => match event {
                SharingEvent::Schedulable { job, schedulable } => {
                    self.update_part(job, index, |part| part.schedulable = schedulable);
                }
                SharingEvent::Described(job, description) => {
                    self.handle_description(job, index, description)
                }
                SharingEvent::Usage(sample) => self.sharing.add_sample(self.now, index, &sample),
                SharingEvent::Warning(text) => self.warn(index, &text),
            },
        }
    }

    /// Records the largest possible error in a node's estimate of the controller's clock.
    pub fn set_clock_error(&mut self, index: NodeIndex, error: Option<Duration>) {
        self.nodes[index].clock_error = error;
    }

    /// The largest possible error in a node's estimate of the controller's clock.
    pub fn clock_error(&self, index: NodeIndex) -> Option<Duration> {
        self.nodes[index].clock_error
    }

    /// Makes a node's job inventory and our own records agree, whatever messages were lost.
    fn reconcile(&mut self, index: NodeIndex, inventory: &[InventoryEntry]) {
        self.nodes[index].connection = NodeConnection::Up;
        self.nodes[index].unexpected_jobs.clear();
        let mut missing = self.nodes[index].jobs.clone();
        for &InventoryEntry { job: id, cluster, schedulable, description } in inventory {
            let expected =
                self.job(id).map(|job| (job.origin == JobSource::Submitted).then_some(self.id));
            if expected == Some(cluster) && missing.remove(&id) {
                self.handle_description(id, index, description);
                self.update_part(id, index, |part| {
                    (part.schedulable, part.tracked) = (schedulable, true)
                });
                self.repeat_orders(id, index);
                continue;
            }
            self.nodes[index].unexpected_jobs.insert(id);
            match cluster {
                Some(cluster) if cluster == self.id => self.order(index, ClusterOrder::Kill(id)),
                // The job belongs to another store. A controller that was started on the wrong
                // state directory must not kill it.
                Some(_) => self
                    .warn(index, &format!("its job {id} is not in this store, and is left to run")),
                None => self.unsaved.orders.push((index, ClusterOrder::Forget(id))),
            }
        }
        // The next heartbeats either report an external job again, or show that it has ended.
        missing.retain(|id| self.jobs[id].origin == JobSource::Submitted);
        for id in missing {
            self.lose_part(id, index, "no longer has it, as after a reboot");
        }
        self.sharing.mark_stale(index);
        self.refresh(index);
    }

    pub(super) fn age_nodes(&mut self, elapsed: Duration) {
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            if let NodeConnection::Absent(time) = &mut node.connection {
                *time += elapsed;
                if *time >= self.settings.node_timeout {
                    node.connection = NodeConnection::Down;
                    self.give_up(index);
                }
            }
            let is_over = |(left, _): &mut (Duration, _)| {
                *left = left.saturating_sub(elapsed);
                left.is_zero()
            };
            if self.nodes[index].cooldown.take_if(is_over).is_some() {
                self.refresh(index);
            }
        }
    }

    fn give_up(&mut self, index: NodeIndex) {
        let cause =
            format!("was lost: nothing was heard from it for {:?}", self.settings.node_timeout);
        self.warn(index, &cause);
        for id in self.nodes[index].jobs.clone() {
            self.lose_part(id, index, &cause);
        }
    }
}

//! Nodes, as they come and go.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_model::{
    ClusterEvent, ClusterOrder, Hardware, Hello, InventoryEntry, JobId, NodeState, SharingEvent,
};
use serde::{Deserialize, Serialize};

use super::capacity::Room;
use super::job::{Origin, Phase};
use super::{Cluster, Effect};

/// How long a node that could not get ready for a job is given none.
const REST: Duration = Duration::from_secs(5);

/// A node's place among those that the controller has heard of since it started.
pub type NodeIndex = usize;

/// What is stored of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    /// Its name.
    pub name: String,
    /// What it offers.
    pub hardware: Hardware,
    pub(super) identity: String,
    pub(super) version: String,
    pub(super) only_user: Option<u32>,
    /// Why it was drained.
    pub(super) drained: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
    /// For this long.
    Absent(Duration),
    /// Connected, after that absence, but it has yet to say which jobs it has.
    Joining(Duration),
    Up,
    Down,
    /// It keeps its index, in case it comes back.
    Removed,
}

pub(super) struct Node {
    pub(super) record: NodeRecord,
    link: Link,
    /// Those with a part here that is not done.
    pub(super) jobs: BTreeSet<JobId>,
    /// Those that it has, and should not.
    pub(super) strays: BTreeSet<JobId>,
    /// For how much longer it rests, and why.
    rest: Option<(Duration, String)>,
    /// How many beats it has sent on this connection.
    pub(super) beats: u32,
    pub(super) clock_error: Option<Duration>,
}

impl Node {
    pub(super) fn is_up(&self) -> bool {
        self.link == Link::Up
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Up | Link::Joining(_))
    }

    pub(super) fn is_removed(&self) -> bool {
        self.link == Link::Removed
    }

    /// As its agent last said.
    pub(super) fn runs_as_root(&self) -> bool {
        self.record.only_user.is_none() && !self.record.hardware.cores.is_empty()
    }

    pub(super) fn forget(&mut self) {
        self.record = NodeRecord { name: self.record.name.clone(), ..NodeRecord::default() };
        (self.link, self.rest) = (Link::Removed, None);
    }

    pub(super) fn state(&self) -> NodeState {
        match self.link {
            Link::Up => NodeState::Up,
            Link::Absent(_) | Link::Joining(_) => NodeState::Unreachable,
            Link::Down | Link::Removed => NodeState::Down,
        }
    }

    /// Why it takes no new jobs.
    pub(super) fn obstacle(&self) -> Option<String> {
        let stray = self
            .strays
            .first()
            .map(|job| format!("it still has a job {job} that is not this controller's"));
        let absent = (!self.is_up()).then(|| "its agent is not connected".to_owned());
        self.record.drained.clone().or(absent).or(stray).or_else(|| Some(self.rest.clone()?.1))
    }
}

impl Cluster {
    /// An agent has connected. It takes the place of any earlier connection of the same agent.
    pub fn join(&mut self, hello: Hello) -> Result<NodeIndex, String> {
        hello.check()?;
        let Hello { name, hardware, identity, version, only_user, .. } = hello;
        let known = self.names.get(&name).copied();
        let index = known.unwrap_or_else(|| {
            self.add_node(NodeRecord { name: name.clone(), ..Default::default() })
        });
        let node = &self.nodes[index];
        if node.is_connected() && node.record.identity != identity {
            return Err(format!(
                "another agent has joined as {name}; give this one its own --name"
            ));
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
        node.link =
            Link::Joining(if let Link::Absent(time) = node.link { time } else { Duration::ZERO });
        node.beats = 0;
        self.refresh(index);
        Ok(index)
    }

    /// A node's connection is gone. Its jobs run on, and nothing is frozen for them.
    pub fn leave(&mut self, index: NodeIndex) {
        let node = &mut self.nodes[index];
        node.link = match node.link {
            Link::Up => Link::Absent(Duration::ZERO),
            Link::Joining(time) => Link::Absent(time),
            Link::Absent(_) | Link::Down | Link::Removed => return,
        };
        node.clock_error = None;
        self.unsaved.orders.retain(|&(node, _)| node != index);
        for id in node.jobs.clone() {
            if self.jobs[&id].phase == Phase::Preparing {
                self.lose_part(id, index, "went out of reach");
            } else {
                self.update_part(id, index, |part| {
                    (part.schedulable, part.tracked) = (false, false)
                });
            }
        }
        self.refresh(index);
    }

    /// Takes in what a connected node says.
    pub fn hear(&mut self, index: NodeIndex, event: ClusterEvent) {
        match event {
            ClusterEvent::JobInventory(holdings) => self.reconcile(index, &holdings),
            _ if !self.nodes[index].is_up() => {}
            ClusterEvent::Prepared(job, address) => self.prepared(job, index, address),
            ClusterEvent::Refused(job, reason) => {
                self.rest(index, &reason);
                self.lose_part(job, index, &format!("could not take it: {reason}"));
            }
            ClusterEvent::Begun(job) => _ = self.jobs.entry(job).and_modify(|job| job.begun = true),
            ClusterEvent::Ended(result) => self.concluded(index, *result),
            ClusterEvent::Heartbeat(beat) => self.beat(index, beat),
            ClusterEvent::Sharing(event) => match event {
                SharingEvent::Schedulable { job, schedulable } => {
                    self.update_part(job, index, |part| part.schedulable = schedulable);
                }
                SharingEvent::Described(job, description) => {
                    self.described(job, index, description)
                }
                SharingEvent::Usage(sample) => self.sharing.count(self.now, index, &sample),
                SharingEvent::Warning(text) => self.warn(index, &text),
            },
        }
    }

    /// Notes how far off a node's idea of our clock can be.
    pub fn set_clock_error(&mut self, index: NodeIndex, error: Option<Duration>) {
        self.nodes[index].clock_error = error;
    }

    /// How far off a node's idea of our clock can be.
    pub fn clock_error(&self, index: NodeIndex) -> Option<Duration> {
        self.nodes[index].clock_error
    }

    /// What is stored of a node.
    pub fn node(&self, index: NodeIndex) -> &NodeRecord {
        &self.nodes[index].record
    }

    /// The name at each index, with those of removed nodes.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.record.name.as_str())
    }

    pub(super) fn add_node(&mut self, record: NodeRecord) -> NodeIndex {
        let index = self.nodes.len();
        self.names.insert(record.name.clone(), index);
        let (jobs, strays, rest, beats, clock_error) = Default::default();
        self.nodes.push(Node {
            record,
            link: Link::Absent(Duration::ZERO),
            jobs,
            strays,
            rest,
            beats,
            clock_error,
        });
        self.rooms.push(Room::default());
        self.refresh(index);
        index
    }

    /// Works out a node's room again.
    pub(super) fn refresh(&mut self, index: NodeIndex) {
        let node = &self.nodes[index];
        let mut room = Room::new(&node.record, self.settings.share);
        for job in node.jobs.iter().map(|id| &self.jobs[id]).filter(|job| job.occupies()) {
            job.live_parts()
                .filter(|it| it.index == index)
                .for_each(|it| room.take(it, job.is_alone()));
        }
        room.open = node.obstacle().is_none();
        (self.rooms[index], self.wants_pass) = (room, true);
    }

    pub(super) fn rest(&mut self, index: NodeIndex, reason: &str) {
        self.warn(index, reason);
        self.nodes[index].rest = Some((REST, reason.into()));
        self.refresh(index);
    }

    fn warn(&mut self, index: NodeIndex, text: &str) {
        self.effects.push(Effect::Warn(format!("node {}: {text}", self.node(index).name)));
    }

    /// Brings a node's jobs and ours into agreement, whatever was lost between us.
    fn reconcile(&mut self, index: NodeIndex, holdings: &[InventoryEntry]) {
        self.nodes[index].link = Link::Up;
        self.nodes[index].strays.clear();
        let mut missing = self.nodes[index].jobs.clone();
        for &InventoryEntry { job: id, cluster, schedulable, description } in holdings {
            let expected =
                self.job(id).map(|job| (job.origin == Origin::Submitted).then_some(self.id));
            if expected == Some(cluster) && missing.remove(&id) {
                self.described(id, index, description);
                self.update_part(id, index, |part| {
                    (part.schedulable, part.tracked) = (schedulable, true)
                });
                self.repeat_orders(id, index);
                continue;
            }
            self.nodes[index].strays.insert(id);
            match cluster {
                Some(cluster) if cluster == self.id => self.order(index, ClusterOrder::Kill(id)),
                // A controller that is started on the wrong directory must not end any job.
                Some(_) => self
                    .warn(index, &format!("its job {id} is not in this store, and is left to run")),
                None => self.unsaved.orders.push((index, ClusterOrder::Forget(id))),
            }
        }
        // A found job is found again, or is seen to be over, by the next beats.
        missing.retain(|id| self.jobs[id].origin == Origin::Submitted);
        for id in missing {
            self.lose_part(id, index, "no longer has it, as after a reboot");
        }
        self.sharing.mark_stale(index);
        self.refresh(index);
    }

    pub(super) fn age_nodes(&mut self, elapsed: Duration) {
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            if let Link::Absent(time) = &mut node.link {
                *time += elapsed;
                if *time >= self.settings.node_timeout {
                    node.link = Link::Down;
                    self.give_up(index);
                }
            }
            let is_over = |(left, _): &mut (Duration, _)| {
                *left = left.saturating_sub(elapsed);
                left.is_zero()
            };
            if self.nodes[index].rest.take_if(is_over).is_some() {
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

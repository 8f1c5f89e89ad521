//! A job's life cycle, from preparing its nodes to the end of its last part.
//!
//! The command starts only after the job is saved as running, and a node forgets a result only after
//! that result is saved. So a crash of the controller neither repeats a job nor loses its end.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use lockstep_model::{
    Allocation, ClusterOrder, Description, Exit, JobId, JobResult, JobState, LaunchRequest, Peer,
    Script, Share,
};

use super::job::{ClusterJob, JobPart, JobPhase, JobSource};
use super::node::NodeIndex;
use super::state::{Cluster, ClusterEffect};

/// The time from sending a job `SIGTERM` until killing it.
const GRACE: Duration = Duration::from_secs(10);
const SIGTERM: u8 = 15;
/// How often a job's use of its time limit is saved. A restart loses the use since the last save.
const SAVE_USE_EVERY_S: f64 = 60.0;
/// A job is not requeued after this many attempts, since the job itself may be crashing its nodes.
const MAX_ATTEMPTS: u32 = 5;

impl Cluster {
    /// Makes the launch request for each of a job's nodes. `token` and `key` are fresh secrets.
    pub fn launch_requests(
        &self,
        id: JobId,
        script: &Script,
        token: u64,
        key: &str,
    ) -> Vec<(NodeIndex, LaunchRequest)> {
        let Some(job) = self.job(id) else { return Vec::new() };
        let share = |part: &JobPart| {
            let all = self.node(part.index).hardware.cores.iter();
            let cores = all.filter(|core| part.cores.binary_search(&core.index).is_ok());
            Share { node: part.node.clone(), ranks: part.ranks, cores: cores.cloned().collect() }
        };
        let needs = &job.submission.needs;
        let request = |(at, part): (usize, &JobPart)| {
            let known = if at == 0 { &job.parts[..] } else { std::slice::from_ref(part) };
            let allocation = Allocation {
                shares: known.iter().map(share).collect(),
                cores_per_rank: needs.cores_per_task(),
                has_ranks: needs.ranks.is_some(),
            };
            let request = LaunchRequest {
                job: id,
                cluster: self.id,
                token,
                user: job.user.clone(),
                script: script.clone(),
                logs: (at == 0).then(|| job.submission.logs.of(id)),
                is_repeat: job.attempts > 0,
                description: job.submission.description,
                allocation,
                memory_bytes: needs.memory_bytes,
                key: key.into(),
                address: Ipv4Addr::LOCALHOST.into(),
            };
            (part.index, request)
        };
        job.parts.iter().enumerate().map(request).collect()
    }

    /// Fails a job whose launch requests could not be made.
    pub fn abandon(&mut self, id: JobId, reason: String) {
        let Some(job) = self.change(id) else { return };
        (job.outcome, job.reason) = (Some(JobState::Failed), Some(reason));
        let nodes: Vec<NodeIndex> = job.live_parts().map(|part| part.index).collect();
        for node in nodes {
            self.end_part(id, node);
        }
    }

    pub(super) fn prepare(&mut self, id: JobId, mut parts: Vec<JobPart>) {
        self.dequeue(id);
        for part in &mut parts {
            part.node.clone_from(&self.node(part.index).name);
        }
        self.jobs.entry(id).and_modify(|job| (job.phase, job.parts) = (JobPhase::Preparing, parts));
        self.place(id);
        self.effects.push(ClusterEffect::Prepare(id));
    }

    /// Charges a job's parts to their nodes' capacity. Idempotent.
    pub(super) fn place(&mut self, id: JobId) {
        self.placed.insert(id);
        for node in self.live_nodes(id) {
            self.nodes[node].jobs.insert(id);
            self.refresh(node);
        }
        self.update_sharing(id);
    }

    /// Adds a job to those that take turns on their cores, or removes it, according to its state.
    pub(super) fn update_sharing(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        self.sharing.remove(self.now, id);
        if job.phase == JobPhase::Running
            && job.outcome.is_none()
            && job.occupies()
            && !job.suspended
        {
            let cores = job.live_parts().map(|part| (part.index, part.cores.clone())).collect();
            let schedulable = job.live_parts().all(|part| part.schedulable);
            self.sharing.add(self.now, id, cores, job.description(), schedulable);
        }
    }

    /// Changes fields of a part that are not stored, and so need no save.
    pub(super) fn update_part(
        &mut self,
        id: JobId,
        node: NodeIndex,
        update: impl FnOnce(&mut JobPart),
    ) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(part) = job.part_on(node) {
            update(part);
        }
        self.sharing.set_schedulable(self.now, id, job.live_parts().all(|part| part.schedulable));
    }

    pub(super) fn handle_description(
        &mut self,
        id: JobId,
        node: NodeIndex,
        description: Description,
    ) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|_| self.nodes[node].jobs.contains(&id)) {
            let before = job.description();
            job.from_ranks = description.or(job.from_ranks);
            if job.description() != before {
                self.update_sharing(id);
            }
        }
    }

    pub(super) fn handle_prepared(&mut self, id: JobId, node: NodeIndex, address: SocketAddr) {
        let is_waiting =
            |job: &ClusterJob| job.phase == JobPhase::Preparing && job.outcome.is_none();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| is_waiting(job)) else { return };
        if let Some(part) = job.part_on(node) {
            part.address = Some(address);
        }
        if job.parts.iter().all(|part| part.address.is_some()) {
            (job.phase, job.started_at, job.reason) = (JobPhase::Running, Some(self.unix_s), None);
            job.attempts += 1;
            let first = job.parts[0].index;
            self.effects
                .push(ClusterEffect::Started(id, (self.unix_s - job.submitted_at).max(0.0)));
            self.unsaved.jobs.insert(id);
            self.repeat_orders(id, first);
            self.update_sharing(id);
        }
    }

    /// Sends a node the order that fits a job's state, in case an earlier one was lost.
    pub(super) fn repeat_orders(&mut self, id: JobId, node: NodeIndex) {
        let job = &self.jobs[&id];
        let is_first = job.parts[0].index == node;
        match (&job.origin, job.outcome, job.grace) {
            (_, Some(_), None) => self.order(node, ClusterOrder::Kill(id)),
            // The launcher on the first node ends the ranks on the others.
            (JobSource::Submitted, Some(_), Some(_)) if !is_first => {}
            (_, Some(_), Some(_)) => {
                self.order(node, ClusterOrder::Signal { job: id, signal: SIGTERM.into() });
            }
            (JobSource::Submitted, None, _) if is_first => {
                let peer =
                    |part: &JobPart| Some(Peer { node: part.node.clone(), address: part.address? });
                let peers = job.parts.iter().filter_map(peer).collect();
                self.unsaved.orders.push((node, ClusterOrder::Begin(id, peers)));
            }
            (JobSource::Submitted, None, _) => {}
            (JobSource::External { .. }, None, _) => self.track(id, node),
        }
    }

    /// Sends a job `SIGTERM`, and kills it after the grace period.
    pub(super) fn stop(&mut self, id: JobId, outcome: JobState, reason: String) {
        self.dequeue(id);
        let Some(job) = self.change(id) else { return };
        let grace = (job.phase == JobPhase::Running && job.outcome.is_none()).then_some(GRACE);
        if job.outcome.is_none_or(|earlier| earlier == JobState::Pending) {
            (job.outcome, job.reason) = (Some(outcome), Some(reason));
            self.end_all(id, grace);
        }
    }

    fn end_all(&mut self, id: JobId, grace: Option<Duration>) {
        self.jobs.entry(id).and_modify(|job| (job.grace, job.suspended) = (grace, false));
        self.update_sharing(id);
        for node in self.live_nodes(id) {
            self.sharing.mark_stale(node);
            if self.nodes[node].is_up() {
                self.repeat_orders(id, node);
            }
        }
        self.finish_if_done(id);
    }

    pub(super) fn handle_result(&mut self, node: NodeIndex, result: JobResult) {
        let (id, name) = (result.job, self.node(node).name.clone());
        self.unsaved.orders.push((node, ClusterOrder::Forget(id)));
        if self.nodes[node].unexpected_jobs.remove(&id) || !self.nodes[node].jobs.contains(&id) {
            return self.refresh(node);
        }
        let Some(job) = self.change(id) else { return };
        let (trouble, attempt) = (result.trouble.clone(), job.attempts);
        // Only the first node runs the command. The other parts end by being killed.
        let ran_command = job.origin == JobSource::Submitted && job.parts[0].index == node;
        let code = result.exit.filter(|_| ran_command).map(Exit::code);
        let has_exit = code.is_some();
        let is_first_end = job.origin == JobSource::Submitted && job.outcome.is_none();
        let cause =
            format!("gave it up: {}", trouble.as_deref().unwrap_or("its keeper was told to stop"));
        if job.phase == JobPhase::Preparing {
            if is_first_end {
                self.cool_down(node, &cause);
            }
            return self.lose_part(id, node, &cause);
        }
        self.unsaved.results.push((attempt, name.clone(), result));
        if is_first_end && !has_exit {
            return self.lose_part(id, node, &cause);
        }
        let Some(job) = self.change(id) else { return };
        job.reason = job.reason.take().or(trouble.map(|trouble| format!("on {name}: {trouble}")));
        job.exit_code = job.exit_code.or(code);
        if is_first_end {
            job.outcome =
                Some(if code == Some(0) { JobState::Completed } else { JobState::Failed });
        }
        let kills_the_rest = has_exit && (is_first_end || job.grace.is_some());
        self.end_part(id, node);
        if kills_the_rest && self.placed.contains(&id) {
            self.end_all(id, None);
        }
    }

    /// Ends a part that its node has lost. `cause` completes a sentence that starts "node NAME".
    pub(super) fn lose_part(&mut self, id: JobId, node: NodeIndex, cause: &str) {
        let reason = format!("node {} {cause}", self.node(node).name);
        let is_here = self.nodes[node].jobs.contains(&id);
        let Some(job) = self.change(id).filter(|_| is_here) else { return };
        let may_repeat = job.submission.requeue && job.attempts < MAX_ATTEMPTS;
        let is_first_loss = job.origin == JobSource::Submitted && job.outcome.is_none();
        if is_first_loss {
            let is_queued_again = job.phase == JobPhase::Preparing || may_repeat;
            job.outcome = Some(if is_queued_again { JobState::Pending } else { JobState::Failed });
            job.reason = None;
        }
        job.reason.get_or_insert(reason);
        self.end_part(id, node);
        if is_first_loss && self.placed.contains(&id) {
            self.end_all(id, None);
        }
    }

    pub(super) fn end_part(&mut self, id: JobId, node: NodeIndex) {
        if let Some(part) = self.change(id).and_then(|job| job.part_on(node)) {
            part.done = true;
        }
        self.nodes[node].jobs.remove(&id);
        self.refresh(node);
        self.update_sharing(id);
        self.finish_if_done(id);
    }

    /// Ends or requeues a job, if none of its parts is left.
    pub(super) fn finish_if_done(&mut self, id: JobId) {
        let unix_s = self.unix_s;
        let Some(job) = self.change(id).filter(|job| job.live_parts().next().is_none()) else {
            return;
        };
        if job.origin == JobSource::Submitted
            && job.outcome.is_none_or(|it| it == JobState::Pending)
        {
            (job.phase, job.outcome, job.exit_code, job.started_at) =
                (JobPhase::Queued, None, None, None);
            (job.parts, job.used_s, job.begun, job.grace, job.wait) = Default::default();
            self.enqueue(id);
        } else {
            (job.phase, job.ended_at) = (JobPhase::Over, Some(unix_s));
            // A launcher can exit with 0 on `SIGTERM`, which must not look like a success.
            if matches!(job.outcome, Some(JobState::Cancelled | JobState::Timeout)) {
                job.exit_code = job.exit_code.filter(|&code| code != 0).or(Some(128 + SIGTERM));
            }
            if let JobSource::External { key: Some(key), .. } = &job.origin {
                let key = (job.user.uid, key.clone());
                self.external_ids.remove(&key);
            }
        }
        self.placed.remove(&id);
    }

    /// Counts `elapsed` against the grace periods and time limits of the running jobs.
    pub(super) fn age_jobs(&mut self, elapsed: Duration) {
        let (mut out_of_grace, mut overdue) = (Vec::new(), Vec::new());
        for &id in &self.placed {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            if let Some(left) = &mut job.grace {
                *left = left.saturating_sub(elapsed);
                out_of_grace.extend(left.is_zero().then_some(id));
            }
            let is_counting =
                job.phase == JobPhase::Running && job.outcome.is_none() && !job.suspended;
            if let Some(limit) = job.submission.time_limit_s.filter(|_| is_counting) {
                let before = job.used_s;
                job.used_s += elapsed.as_secs_f64() / self.sharing.turns(id);
                if (before / SAVE_USE_EVERY_S).floor() < (job.used_s / SAVE_USE_EVERY_S).floor() {
                    self.unsaved.jobs.insert(id);
                }
                overdue.extend((job.used_s >= limit as f64).then_some((id, limit)));
            }
        }
        for id in out_of_grace {
            self.end_all(id, None);
        }
        for (id, limit) in overdue {
            self.stop(id, JobState::Timeout, format!("it reached its time limit of {limit} s"));
        }
    }

    /// Tells a node an external job's id, and whether the job is adopted.
    pub(super) fn track(&mut self, job: JobId, node: NodeIndex) {
        let local = self
            .external_parts_on(node)
            .find(|&(id, _)| id == job)
            .and_then(|(_, it)| it.local.clone());
        let adopted = self.jobs[&job].occupies();
        self.unsaved
            .orders
            .extend(local.map(|local| (node, ClusterOrder::Track { job, local, adopted })));
    }

    pub(super) fn external_parts_on(
        &self,
        node: NodeIndex,
    ) -> impl Iterator<Item = (JobId, &JobPart)> {
        let jobs = self.nodes[node].jobs.iter().map(|id| &self.jobs[id]);
        let external = jobs.filter(|job| job.origin != JobSource::Submitted);
        external.filter_map(move |job| {
            Some((job.id, job.live_parts().find(|part| part.index == node)?))
        })
    }
}

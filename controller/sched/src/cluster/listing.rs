//! Jobs and nodes as users see them.

use lockstep_model::{JobDetail, JobInfo, NodeInfo, Selection};

use super::job::{ClusterJob, JobPhase, JobSource};
use super::state::Cluster;

impl Cluster {
    /// Describes a live or stored job, leaving out what the user `uid` may not see.
    pub fn describe(&self, uid: u32, job: &ClusterJob) -> JobInfo {
        let asked = &job.submission;
        let away = job
            .live_parts()
            .find(|part| job.phase != JobPhase::Over && !self.nodes[part.index].is_up());
        let may_access = self.may_access(uid, job);
        // A failure's reason can quote the job's paths, so other users do not see it.
        let reason = match (job.wait(), &job.reason) {
            (Some(wait), Some(earlier)) if may_access => {
                Some(format!("{}; queued again, since {earlier}", wait.explanation()))
            }
            (Some(wait), _) => Some(wait.explanation().into()),
            (None, _) if !may_access => None,
            (None, reason) => {
                reason.clone().or(away.map(|part| format!("node {} is out of reach", part.node)))
            }
        };
        let detail = may_access.then(|| {
            let progress =
                if job.phase == JobPhase::Running { job.progress() } else { Default::default() };
            JobDetail {
                command: asked.command.clone(),
                comment: asked.comment.clone(),
                logs: (job.origin == JobSource::Submitted).then(|| asked.logs.of(job.id)),
                efficiency: progress.efficiency(),
                exact: progress.is_exact(),
                phases: progress.phases,
            }
        });
        JobInfo {
            id: job.id,
            name: asked.name.clone(),
            uid: job.user.uid,
            state: job.state(),
            reason,
            priority: asked.priority,
            needs: asked.needs.clone(),
            time_limit_s: asked.time_limit_s,
            nodes: job.parts.iter().map(|part| part.node.clone()).collect(),
            submitted_at: job.submitted_at,
            started_at: job.started_at,
            ended_at: job.ended_at,
            elapsed_s: job
                .started_at
                .map(|start| (job.ended_at.unwrap_or(self.unix_s) - start).max(0.0)),
            attempts: job.attempts,
            exit_code: job.exit_code.filter(|_| job.phase == JobPhase::Over),
            detail,
        }
    }

    /// The selected jobs up to the selection's limit, running ones first, and their total number.
    pub fn select(&self, selection: &Selection) -> (Vec<&ClusterJob>, usize) {
        let is_selected = |job: &&ClusterJob| selection.uid.is_none_or(|uid| uid == job.user.uid);
        let selected = self.placed().chain(self.queued()).filter(is_selected);
        let of_user = |uid| self.queued_by_user.get(&uid).map_or(0, |&(count, _)| count);
        let queued = selection.uid.map_or(self.queue.len(), of_user);
        (
            selected.take(selection.limit).collect(),
            self.placed().filter(is_selected).count() + queued,
        )
    }

    /// Every node, in the order in which they first joined.
    pub fn nodes(&self) -> impl Iterator<Item = NodeInfo> {
        let known = self.nodes.iter().zip(&self.capacities).filter(|(node, _)| !node.is_removed());
        known.map(|(node, capacity)| NodeInfo {
            name: node.record.name.clone(),
            state: node.state(),
            drained: node.record.drained.is_some(),
            reason: node.unavailable_reason(),
            cores: node.record.hardware.cores.len() as u32,
            sockets: node.record.hardware.sockets() as u32,
            numa_nodes: node.record.hardware.numa_nodes() as u32,
            busy_cores: capacity.busy_cores(),
            memory_bytes: node.record.hardware.memory_bytes,
            allocated_bytes: capacity.used,
            jobs: node.jobs.iter().copied().collect(),
            version: node.record.version.clone(),
            clock_error_s: node.clock_error.map(|error| error.as_secs_f64()),
        })
    }
}

//! Heartbeats, and the external jobs that they report. Parts from several nodes become one job.

use lockstep_model::{ExternalJob, Heartbeat, JobId, Needs, Submission, User};

use super::job::{ClusterJob, JobPart, JobPhase, JobSource};
use super::node::NodeIndex;
use super::state::Cluster;

/// A restarted agent has this many heartbeats to find an external job again before it counts as ended.
const SEARCH_HEARTBEATS: u32 = 5;

impl Cluster {
    pub(super) fn handle_heartbeat(&mut self, node: NodeIndex, heartbeat: Heartbeat) {
        for (id, progress) in heartbeat.jobs {
            let part = self.jobs.get_mut(&id).and_then(|job| job.part_on(node));
            if let Some(part) = part {
                part.progress = progress;
            }
        }
        let locals: Vec<String> = heartbeat.external.iter().map(|it| it.local.clone()).collect();
        for external in heartbeat.external {
            self.handle_external(node, external);
        }

        let heartbeats = &mut self.nodes[node].heartbeats;
        *heartbeats = heartbeats.saturating_add(1);
        if *heartbeats >= SEARCH_HEARTBEATS {
            let is_gone = |part: &JobPart| {
                !part.tracked && part.local.as_ref().is_some_and(|it| !locals.contains(it))
            };
            let gone: Vec<JobId> = self
                .external_parts_on(node)
                .filter(|(_, part)| is_gone(part))
                .map(|it| it.0)
                .collect();
            for id in gone {
                self.end_part(id, node);
            }
        }
    }

    fn handle_external(&mut self, node: NodeIndex, external: ExternalJob) {
        let known = self
            .external_parts_on(node)
            .find(|(_, part)| part.local.as_ref() == Some(&external.local));
        let id = match known {
            // The `Track` order was sent, and crossed this heartbeat.
            Some((_, part)) if part.tracked => return,
            Some((id, _)) => id,
            None => self.add_external(node, external),
        };
        self.update_part(id, node, |part| part.tracked = true);
        self.track(id, node);
    }

    fn add_external(&mut self, node: NodeIndex, external: ExternalJob) -> JobId {
        let ExternalJob { local, key, uid, program, world_size, mut cores, age_s, is_batch } =
            external;
        let same = key.clone().and_then(|key| self.external_ids.get(&(uid, key)).copied());
        let id = match same {
            Some(id) if !self.nodes[node].jobs.contains(&id) => id,
            _ => {
                let key = key.filter(|_| same.is_none());
                let needs = Needs { ranks: world_size, ..Needs::default() };
                let submission = Submission {
                    name: program.clone(),
                    command: program,
                    needs,
                    ..Default::default()
                };
                let origin = JobSource::External {
                    key: key.clone(),
                    adopted: self.settings.adopts && !is_batch,
                };
                let id = self.add_job(|id, now| ClusterJob {
                    origin,
                    phase: JobPhase::Running,
                    attempts: 1,
                    started_at: Some(now - age_s),
                    ..ClusterJob::new(id, User { uid, ..User::default() }, submission, now - age_s)
                });
                self.external_ids.extend(key.map(|key| ((uid, key), id)));
                id
            }
        };
        cores.sort_unstable();
        let name = self.node(node).name.clone();
        let part =
            JobPart { node: name, index: node, cores, local: Some(local), ..JobPart::default() };
        if let Some(job) = self.change(id) {
            job.parts.push(part);
        }
        self.place(id);
        id
    }

    /// The external jobs whose name on some node satisfies `is_meant`.
    pub(super) fn external_jobs_named(
        &self,
        is_meant: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = &ClusterJob> {
        self.placed().filter(move |job| {
            job.parts.iter().any(|it| it.local.as_deref().is_some_and(&is_meant))
        })
    }
}

//! Jobs that something else started, put together from what each node sees of them.

use lockstep_model::{ExternalJob, Heartbeat, JobId, Needs, Submission, User};

use super::job::{ClusterJob, JobPart, Origin, Phase};
use super::node::NodeIndex;
use super::state::Cluster;

/// An agent that has just started is given this many beats to find its ranks again.
const SEARCH_BEATS: u32 = 5;

impl Cluster {
    pub(super) fn beat(&mut self, node: NodeIndex, beat: Heartbeat) {
        for (id, progress) in beat.jobs {
            let part = self.jobs.get_mut(&id).and_then(|job| job.part_on(node));
            part.into_iter().for_each(|part| part.progress.clone_from(&progress));
        }
        let locals: Vec<String> = beat.external.iter().map(|it| it.local.clone()).collect();
        beat.external.into_iter().for_each(|sighting| self.sight(node, sighting));

        let beats = &mut self.nodes[node].beats;
        *beats = beats.saturating_add(1);
        if *beats >= SEARCH_BEATS {
            let is_gone = |part: &JobPart| {
                !part.tracked && part.local.as_ref().is_some_and(|it| !locals.contains(it))
            };
            let gone: Vec<JobId> =
                self.found_on(node).filter(|(_, part)| is_gone(part)).map(|it| it.0).collect();
            gone.into_iter().for_each(|id| self.end_part(id, node));
        }
    }

    fn sight(&mut self, node: NodeIndex, sighting: ExternalJob) {
        let known =
            self.found_on(node).find(|(_, part)| part.local.as_ref() == Some(&sighting.local));
        let id = match known {
            // Our order is on its way.
            Some((_, part)) if part.tracked => return,
            Some((id, _)) => id,
            None => self.add_sighting(node, sighting),
        };
        self.update_part(id, node, |part| part.tracked = true);
        self.track(id, node);
    }

    fn add_sighting(&mut self, node: NodeIndex, sighting: ExternalJob) -> JobId {
        let ExternalJob { local, key, uid, program, world_size, mut cores, age_s, is_batch } =
            sighting;
        let same = key.clone().and_then(|key| self.found.get(&(uid, key)).copied());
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
                let origin =
                    Origin::Found { key: key.clone(), adopted: self.settings.adopts && !is_batch };
                let id = self.add_job(|id, now| ClusterJob {
                    origin,
                    phase: Phase::Running,
                    attempts: 1,
                    started_at: Some(now - age_s),
                    ..ClusterJob::new(id, User { uid, ..User::default() }, submission, now - age_s)
                });
                self.found.extend(key.map(|key| ((uid, key), id)));
                id
            }
        };
        cores.sort_unstable();
        let name = self.node(node).name.clone();
        let part =
            JobPart { node: name, index: node, cores, local: Some(local), ..JobPart::default() };
        self.change(id).into_iter().for_each(|job| job.parts.push(part.clone()));
        self.place(id);
        id
    }

    /// The found jobs that an agent calls by a name that `is_meant`.
    pub(super) fn found_by_name(
        &self,
        is_meant: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = &ClusterJob> {
        self.placed().filter(move |job| {
            job.parts.iter().any(|it| it.local.as_deref().is_some_and(&is_meant))
        })
    }
}

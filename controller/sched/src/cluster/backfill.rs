//! Starts jobs by priority. The first that does not fit gets a reservation, and later ones start
//! only where they cannot delay it, by the time limits (EASY backfill).

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound;

use lockstep_model::WaitReason;

use super::capacity::{Assume, ClusterCapacity, JobDemand, NodeCapacity};
use super::job::{ClusterJob, JobPart};
use super::node::NodeIndex;
use super::state::Cluster;

/// One scheduling pass ends at any of these three limits. Jobs with equal needs have one shape.
const MAX_WAITING: usize = 2000;
const MAX_SHAPES: usize = 200;
const MAX_STARTS: usize = 256;
/// A user's remaining jobs are skipped after this many shapes that would not fit even if running
/// jobs ended. Otherwise one user could use up a pass, and hold up everybody else.
const MAX_UNPLACEABLE: usize = 50;

/// A request to pick a job's nodes from candidates that all have the capacity.
pub struct NodeChoice<'a> {
    /// The cluster, before the job is placed.
    pub cluster: &'a Cluster,
    /// The job.
    pub job: &'a ClusterJob,
    /// The nodes to pick from. Those that would waste the least capacity come first.
    pub candidates: &'a [NodeIndex],
    /// How many nodes to pick. The first one picked runs the command.
    pub count: usize,
}

/// The nodes that the first blocked job will get, and when.
struct BackfillReservation {
    /// In seconds from now. Infinite if the start depends on a job with no time limit.
    starts_in: f64,
    /// For each reserved node: its capacity at the start, and what is free both now and then.
    capacities: BTreeMap<NodeIndex, (NodeCapacity, NodeCapacity)>,
}

impl Cluster {
    /// Whether anything has changed that could let a job start.
    pub fn wants_to_schedule(&self) -> bool {
        self.needs_scheduling && !self.queue.is_empty()
    }

    /// Starts the jobs that fit. `choose` picks each job's nodes: an invalid pick is replaced by the
    /// first candidates, and `None` makes the job wait.
    pub fn schedule(&mut self, mut choose: impl FnMut(NodeChoice) -> Option<Vec<NodeIndex>>) {
        let (mut after, mut reservation) = (Bound::Unbounded, None::<BackfillReservation>);
        let (mut refused, hasher) = (HashMap::new(), RandomState::new());
        let (mut waiting, mut shapes, mut starts) = (0, 0, 0);
        let mut unplaceable: HashMap<u32, usize> = HashMap::new();
        while let Some(&place @ (_, id)) = self.queue.range((after, Bound::Unbounded)).next()
            && waiting < MAX_WAITING
            && shapes < MAX_SHAPES
            && starts < MAX_STARTS
        {
            after = Bound::Excluded(place);
            let job = &self.jobs[&id];
            let unplaceable = unplaceable.entry(job.user.uid).or_default();
            if *unplaceable >= MAX_UNPLACEABLE {
                continue;
            }
            let asked = &job.submission;
            let shape =
                hasher.hash_one((&asked.needs, job.user.uid, job.is_alone(), asked.time_limit_s));
            let known = refused.get(&shape).copied();
            match known
                .map_or_else(|| self.find_capacity(job, reservation.as_mut(), &mut choose), Err)
            {
                Ok(parts) => {
                    self.prepare(id, parts);
                    if let Some(reservation) = &mut reservation {
                        reservation.refresh(&self.capacities, &self.jobs[&id]);
                    }

                    starts += 1;
                }
                Err(mut wait) => {
                    if refused.insert(shape, wait).is_none() {
                        *if wait <= WaitReason::Memory { &mut shapes } else { unplaceable } += 1;
                    }
                    if wait <= WaitReason::Memory {
                        waiting += 1;
                        match &reservation {
                            None => reservation = Some(self.reserve(job)),
                            Some(_) if wait == WaitReason::Cores => wait = WaitReason::Priority,
                            Some(_) => {}
                        }
                    }
                    self.jobs.entry(id).and_modify(|job| job.wait = wait);
                }
            }
        }
        self.needs_scheduling = starts == MAX_STARTS;
    }

    fn demand<'a>(&self, job: &'a ClusterJob) -> JobDemand<'a> {
        let needs = &job.submission.needs;
        let named = needs.only_nodes.iter().filter_map(|name| self.names.get(name).copied());
        let only = (!needs.only_nodes.is_empty()).then(|| named.collect());
        JobDemand { needs, uid: job.user.uid, is_alone: job.is_alone(), only }
    }

    /// Whether the job could run if the cluster were idle, and no node were down or drained.
    pub(super) fn could_ever_fit(&self, job: &ClusterJob) -> bool {
        ClusterCapacity(self.capacities.iter().collect()).would_fit(
            &self.demand(job),
            1,
            Assume::NodesAreOpen,
        )
    }

    fn find_capacity(
        &self,
        job: &ClusterJob,
        reservation: Option<&mut BackfillReservation>,
        choose: &mut impl FnMut(NodeChoice) -> Option<Vec<NodeIndex>>,
    ) -> Result<Vec<JobPart>, WaitReason> {
        let (demand, share) = (self.demand(job), self.settings.share);
        let mut capacities = ClusterCapacity(self.capacities.iter().collect());
        let fits = |assume| capacities.would_fit(&demand, share, assume);
        if !fits(Assume::Nothing) {
            let causes = [
                (Assume::MemoryIsFree, WaitReason::Memory),
                (Assume::CoresAreFree, WaitReason::Cores),
                (Assume::NodesAreOpen, WaitReason::Nodes),
            ];
            return Err(causes
                .into_iter()
                .find(|&(it, _)| fits(it))
                .map_or(WaitReason::TooLarge, |it| it.1));
        }
        let mut choose = |candidates: &[NodeIndex], count| {
            choose(NodeChoice { cluster: self, job, candidates, count })
        };
        // A job that shares its cores with others runs for up to `share` times its time limit.
        let turns = if capacities.would_fit(&demand, 1, Assume::Nothing) { 1 } else { share };
        let lasts = job.submission.time_limit_s.map(|limit| limit as f64 * f64::from(turns));
        let Some(reservation) =
            reservation.filter(|it| lasts.is_none_or(|lasts| lasts > it.starts_in))
        else {
            return capacities.fit(&demand, share, &mut choose).ok_or(WaitReason::Network);
        };
        for (&index, (_, both)) in &reservation.capacities {
            capacities.0[index] = both;
        }
        let parts = capacities.fit(&demand, share, choose).ok_or(WaitReason::Priority)?;
        for part in &parts {
            reservation
                .capacities
                .entry(part.index)
                .and_modify(|(then, _)| then.take(part, demand.is_alone));
        }
        Ok(parts)
    }

    fn reserve(&self, job: &ClusterJob) -> BackfillReservation {
        let (demand, share) = (self.demand(job), self.settings.share);
        let ends_in = |job: &ClusterJob| match job.submission.time_limit_s {
            _ if job.outcome.is_some() => 0.0,
            Some(limit) if !job.suspended => {
                (limit as f64 - job.used_s).max(0.0) * self.sharing.turns(job.id)
            }
            _ => f64::INFINITY,
        };
        let mut ends: Vec<(f64, &ClusterJob)> =
            self.placed().filter(|it| it.occupies()).map(|it| (ends_in(it), it)).collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        let after = |count: usize| {
            let mut capacities = self.capacities.clone();
            for (_, job) in &ends[..count] {
                for part in job.live_parts() {
                    capacities[part.index].give_back(part, job.is_alone());
                }
            }
            capacities
        };
        let counts: Vec<usize> = (0..ends.len()).collect();
        let needed = counts.partition_point(|&count| {
            !ClusterCapacity(after(count).iter().collect()).would_fit(
                &demand,
                share,
                Assume::Nothing,
            )
        });
        let then = after(needed);
        let parts =
            ClusterCapacity(then.iter().collect()).fit(&demand, share, |_, _| Some(Vec::new()));
        let reserved = parts.into_iter().flatten().map(|part| {
            let mut then = then[part.index].clone();
            then.take(&part, demand.is_alone);
            let both = self.capacities[part.index].and(&then);
            (part.index, (then, both))
        });
        BackfillReservation {
            starts_in: ends[..needed].last().map_or(0.0, |it| it.0),
            capacities: reserved.collect(),
        }
    }
}

impl BackfillReservation {
    fn refresh(&mut self, now: &[NodeCapacity], started: &ClusterJob) {
        for &JobPart { index, .. } in &started.parts {
            self.capacities.entry(index).and_modify(|(then, both)| *both = now[index].and(then));
        }
    }
}

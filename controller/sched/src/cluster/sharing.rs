//! Groups the jobs that share cores, over any number of nodes, for the slice planner.
//!
//! Jobs that are linked by shared cores form a group. Within a group, jobs with no core in common
//! form a row, and run at the same time. Each group has one [`SlicePlanner`], which sees each row
//! as a single job. This file translates between rows and jobs; it divides no time itself.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use lockstep_model::{Description, JobId, JobUsage, Plan, Plans, SharedMemory, Time, UsageSample};

use super::node::NodeIndex;
use crate::planner::SlicePlanner;
use crate::policy::{MIN_SLICE, Policy, longest_slice};

/// The controller gets at most one usage sample in this time, however many nodes there are.
const SAMPLE_SPACING: Duration = Duration::from_micros(500);

struct SharingJob {
    /// The job's cores on each node, ascending.
    cores: BTreeMap<NodeIndex, Vec<u32>>,
    /// The jobs with which it shares at least one core.
    neighbours: BTreeSet<JobId>,
    description: Description,
    schedulable: bool,
    /// The job's group, and its row in that group.
    position: Option<(u64, JobId)>,
}

#[derive(Default)]
struct SharingRow {
    jobs: Vec<JobId>,
    description: Description,
    /// The number of parts that the row's jobs have in all.
    parts: usize,
    /// The parts' usage, collected until every part has been sampled.
    sampled: BTreeMap<(JobId, NodeIndex), (Time, JobUsage)>,
}

struct CoreGroup {
    rows: BTreeMap<JobId, SharingRow>,
    nodes: BTreeSet<NodeIndex>,
    cores: u32,
    /// Each node's memory, as of its latest sample.
    memory: BTreeMap<NodeIndex, SharedMemory>,
    planner: SlicePlanner,
    /// The latest plan. Its ids name rows, not jobs.
    plan: Plan,
}

pub(super) struct SharedCores {
    policy: Policy,
    slice: Duration,
    members: BTreeMap<JobId, SharingJob>,
    on_node: HashMap<NodeIndex, BTreeSet<JobId>>,
    groups: BTreeMap<u64, CoreGroup>,
    serial: u64,
    /// The nodes whose plans have changed.
    stale: BTreeSet<NodeIndex>,
}

impl SharedCores {
    pub(super) fn new(policy: Policy, slice: Duration) -> Self {
        // Under `serial` only adopted jobs can share cores. They run already, so they take turns.
        let policy = if policy == Policy::Serial { Policy::Gang } else { policy };
        let (members, on_node, groups, serial, stale) = Default::default();
        Self { policy, slice, members, on_node, groups, serial, stale }
    }

    pub(super) fn add(
        &mut self,
        now: Time,
        id: JobId,
        cores: BTreeMap<NodeIndex, Vec<u32>>,
        description: Description,
        schedulable: bool,
    ) {
        let mut neighbours = BTreeSet::new();
        for (node, own) in &cores {
            let here = self.on_node.entry(*node).or_default();
            let meets = |other: &&JobId| {
                self.members[other].cores[node].iter().any(|it| own.binary_search(it).is_ok())
            };
            neighbours.extend(here.iter().filter(meets));
            here.insert(id);
        }
        for other in &neighbours {
            self.members.entry(*other).and_modify(|other| {
                other.neighbours.insert(id);
            });
        }
        self.members
            .insert(id, SharingJob { cores, neighbours, description, schedulable, position: None });
        self.regroup(now, [id].into());
    }

    pub(super) fn remove(&mut self, now: Time, id: JobId) {
        let Some(member) = self.members.remove(&id) else { return };
        for node in member.cores.keys() {
            self.on_node.entry(*node).or_default().remove(&id);
        }
        for other in &member.neighbours {
            self.members.entry(*other).and_modify(|other| {
                other.neighbours.remove(&id);
            });
        }
        self.regroup(now, member.neighbours);
    }

    pub(super) fn set_schedulable(&mut self, now: Time, id: JobId, schedulable: bool) {
        let Some(member) = self.members.get_mut(&id).filter(|it| it.schedulable != schedulable)
        else {
            return;
        };
        member.schedulable = schedulable;
        let Some((serial, row)) = member.position else { return };
        if let Some(group) = self.groups.get_mut(&serial) {
            let any = group.rows[&row].jobs.iter().any(|job| self.members[job].schedulable);
            group.planner.set_schedulable(now, row, any);
            group.poll(now);
            self.stale.extend(&group.nodes);
        }
    }

    /// Takes in a node's usage sample. A planner sees a row once all the row's parts are sampled.
    pub(super) fn add_sample(&mut self, now: Time, node: NodeIndex, sample: &UsageSample) {
        let mut touched = BTreeSet::new();
        for (id, &usage) in &sample.jobs {
            let position = self
                .members
                .get(id)
                .filter(|it| it.cores.contains_key(&node))
                .and_then(|it| it.position);
            let row =
                position.and_then(|(serial, row)| self.groups.get_mut(&serial)?.rows.get_mut(&row));
            if let Some(row) = row {
                row.sampled.insert((*id, node), (sample.at, usage));
            }
            touched.extend(position.map(|(serial, _)| serial));
        }
        for serial in touched {
            let Some(group) = self.groups.get_mut(&serial) else { continue };
            group.memory.extend(sample.memory.map(|memory| (node, memory)));
            if let Some(sample) = group.take_sample() {
                group.planner.observe(now, &sample);
                if group.poll(now) {
                    self.stale.extend(&group.nodes);
                }
            }
        }
    }

    pub(super) fn renew(&mut self, now: Time) {
        for group in self.groups.values_mut() {
            if group.poll(now) {
                self.stale.extend(&group.nodes);
            }
        }
    }

    /// The factor by which sharing can stretch a job's run time: the number of rows in its group.
    pub(super) fn turns(&self, id: JobId) -> f64 {
        let position = self.members.get(&id).and_then(|member| member.position);
        position.map_or(1.0, |(serial, _)| self.groups[&serial].rows.len() as f64)
    }

    pub(super) fn mark_stale(&mut self, node: NodeIndex) {
        self.stale.insert(node);
    }

    pub(super) fn take_stale(&mut self) -> BTreeSet<NodeIndex> {
        std::mem::take(&mut self.stale)
    }

    pub(super) fn plans_of(&self, node: NodeIndex) -> Plans {
        let here = self.on_node.get(&node).into_iter().flatten();
        let serials: BTreeSet<u64> =
            here.clone().filter_map(|id| Some(self.members[id].position?.0)).collect();
        let of_jobs = |group: &CoreGroup| {
            let mut plan = group.plan.clone();
            for slot in &mut plan.slots {
                let jobs = slot.jobs.iter().flat_map(|row| &group.rows[row].jobs);
                // A job that cannot be frozen on one of its nodes is frozen on none.
                let named = jobs
                    .map(|id| (*id, &self.members[id]))
                    .filter(|(_, it)| it.schedulable || it.description.is_interactive());
                slot.jobs = named
                    .map(
                        |(id, it)| if it.cores.contains_key(&node) { id } else { JobId::ELSEWHERE },
                    )
                    .collect();
            }
            plan
        };
        let plans = serials.iter().map(|serial| of_jobs(&self.groups[serial]));
        Plans {
            plans: plans.filter(|plan| !plan.slots.is_empty()).collect(),
            spread: here.copied().filter(|id| self.members[id].cores.len() > 1).collect(),
            usage_interval: (serials
                .iter()
                .any(|serial| self.groups[serial].planner.needs_usage_samples()))
            .then(|| UsageSample::INTERVAL.max(SAMPLE_SPACING * self.on_node.len() as u32)),
            ..Plans::default()
        }
    }

    /// Rebuilds the groups of the `seeds`, and of every job that shared cores link to them.
    fn regroup(&mut self, now: Time, mut seeds: BTreeSet<JobId>) {
        while let Some(seed) = seeds.pop_first() {
            let (mut linked, mut next) = (BTreeSet::new(), vec![seed]);
            while let Some(id) = next.pop() {
                let Some(member) = self.members.get_mut(&id).filter(|_| linked.insert(id)) else {
                    continue;
                };
                let old =
                    member.position.take().and_then(|(serial, _)| self.groups.remove(&serial));
                self.stale.extend(old.into_iter().flat_map(|group| group.nodes));
                next.extend(&member.neighbours);
                seeds.remove(&id);
            }
            if linked.len() > 1 {
                self.form_group(now, &linked);
            }
        }
    }

    fn form_group(&mut self, now: Time, jobs: &BTreeSet<JobId>) {
        self.serial += 1;
        let mut rows: Vec<SharingRow> = Vec::new();
        for id in jobs {
            let SharingJob { cores, neighbours, description, .. } = &self.members[id];
            let suits = |row: &SharingRow| {
                row.description == *description
                    && !row.jobs.iter().any(|it| neighbours.contains(it))
            };
            let at = rows.iter().position(suits).unwrap_or_else(|| {
                rows.push(SharingRow { description: *description, ..SharingRow::default() });
                rows.len() - 1
            });
            rows[at].jobs.push(*id);
            rows[at].parts += cores.len();
        }
        // A new group's first row runs first. Vary that row, or frequent regrouping would starve others.
        let first = self.serial as usize % rows.len();
        rows.rotate_left(first);
        let rows: BTreeMap<JobId, SharingRow> = (1..).map(JobId).zip(rows).collect();
        let slice = self.slice.min(longest_slice(rows.len())).max(MIN_SLICE);
        let Ok(mut planner) = SlicePlanner::new(self.policy, slice, rows.len()) else { return };
        for &row in rows.keys() {
            planner.add(row);
        }

        let parts = || jobs.iter().flat_map(|id| &self.members[id].cores);
        let cores: BTreeSet<_> =
            parts().flat_map(|(node, cores)| cores.iter().map(move |it| (node, it))).collect();
        let (nodes, cores) = (parts().map(|(&node, _)| node).collect(), cores.len() as u32);
        let (memory, plan) = Default::default();
        let mut group = CoreGroup { rows, nodes, cores, memory, planner, plan };
        for (&name, row) in &group.rows {
            let any = row.jobs.iter().any(|job| self.members[job].schedulable);
            group.planner.describe(now, name, row.description);
            group.planner.set_schedulable(now, name, any);
            for id in &row.jobs {
                self.members.entry(*id).and_modify(|it| it.position = Some((self.serial, name)));
            }
        }
        group.poll(now);
        self.stale.extend(&group.nodes);
        self.groups.insert(self.serial, group);
    }
}

impl CoreGroup {
    /// Polls the planner, and returns whether it made a new plan.
    fn poll(&mut self, now: Time) -> bool {
        let Some(plan) = self.planner.poll(now) else { return false };
        self.plan = plan;
        true
    }

    /// Builds a sample by rows. The policy compares ordinary rows, so they are included only when all
    /// are complete. An interactive row is sampled more often, and is included as soon as it is.
    fn take_sample(&mut self) -> Option<UsageSample> {
        let is_sampled = |row: &SharingRow| row.sampled.len() == row.parts;
        let has_all =
            self.rows.values().all(|row| is_sampled(row) || row.description.is_interactive());
        let memory =
            self.memory.values().copied().min_by(|a, b| a.available().total_cmp(&b.available()));
        let mut sample = UsageSample {
            at: Time(Duration::MAX),
            cores: self.cores,
            memory,
            jobs: BTreeMap::new(),
        };
        for (&name, row) in &mut self.rows {
            if is_sampled(row) && (has_all || row.description.is_interactive()) {
                let (times, parts): (Vec<Time>, Vec<JobUsage>) =
                    std::mem::take(&mut row.sampled).into_values().unzip();
                sample.at = times.into_iter().fold(sample.at, Time::min);
                sample.jobs.insert(name, sum(&parts));
            }
        }
        (!sample.jobs.is_empty()).then_some(sample)
    }
}

fn sum(parts: &[JobUsage]) -> JobUsage {
    let ranks = parts.iter().map(|part| part.ranks).fold(0, u32::saturating_add);
    let weight = |part: &JobUsage| match ranks {
        0 => 1.0 / parts.len() as f64,
        _ => f64::from(part.ranks) / f64::from(ranks),
    };
    JobUsage {
        ranks,
        running_s: parts.iter().map(|part| part.running_s * weight(part)).sum(),
        cpu_s: parts.iter().map(|part| part.cpu_s).sum(),
        mpi_s: parts.iter().map(|part| part.mpi_s).sum(),
        parked_s: parts.iter().map(|part| part.parked_s).sum(),
        calls: parts.iter().map(|part| part.calls).fold(0, u64::saturating_add),
        steady_calls: parts.iter().map(|part| part.steady_calls).fold(0, u64::saturating_add),
        steady_s: parts.iter().map(|part| part.steady_s).sum(),
        rss_bytes: parts.iter().map(|part| part.rss_bytes).max().unwrap_or(0),
        uncounted_s: parts.iter().map(|part| part.uncounted_s).sum(),
        calls_per_step: parts.iter().map(|part| part.calls_per_step).fold(0, u32::saturating_add),
        exact: parts.iter().all(|part| part.exact),
        in_transit: parts.iter().any(|part| part.in_transit),
    }
}

//! The adaptive policy: time slices, until measurement shows that sharing with parking is faster.
//!
//! Each job's speed alone is measured while it has a slot of its own. Jobs that leave CPU time
//! unused then try one slot together, and keep it while their speeds add up to more than time
//! slices would give.

mod group;
mod member;
mod memory;
mod stats;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lockstep_model::{Description, JobId, Slot, StopWith, Time, UsageSample};
pub use stats::{AdaptiveMode, AdaptiveStats};

use self::group::{GroupDecision, SharingGroup};
use self::member::AdaptiveJob;
use self::memory::MemoryWatch;
use self::window::{UsageWindow, WORTHWHILE_SLACK};
use crate::policy::{MAX_FREEZE, MIN_SLICE};
use crate::rotation::own_slot;

/// The longest slice while a job's speed is unknown, so that the first decision comes soon.
const MEASURING_SLICE: Duration = Duration::from_millis(50);

/// Interactive jobs run for at most the first duration, and then all other jobs get the second.
const INTERACTIVE_TURN: Duration = Duration::from_millis(900);
const OTHERS_TURN: Duration = Duration::from_millis(100);

/// The turn of a job that waits for one that cannot be frozen.
const WAITING_TURN: Duration = Duration::from_millis(50);

/// The slots, a job whose turn must start at once, and the reason.
type Turns = (Vec<Slot>, Option<JobId>, AdaptiveMode);

#[derive(Clone, Debug, Default)]
pub(crate) struct Adaptive {
    members: BTreeMap<JobId, AdaptiveJob>,
    cores: u32,
    group: Option<SharingGroup>,
    memory: MemoryWatch,
    /// The jobs that have the cores to themselves, since they cannot take turns with the others.
    leading: BTreeSet<JobId>,
    /// When the last sample was taken.
    sampled_at: Option<Time>,
    /// When interactive jobs last began to go first, if they still do.
    urgent_since: Option<Time>,
    /// Until this time the other jobs get their compensation for an interactive burst. An
    /// interactive job runs beside them, but does not freeze them.
    compensating_until: Time,
    mode: (AdaptiveMode, Option<Time>),
    stats: AdaptiveStats,
}

impl Adaptive {
    pub fn admit(&mut self, job: JobId) {
        self.members.insert(job, AdaptiveJob::default());
    }

    pub fn remove(&mut self, job: JobId) {
        self.members.remove(&job);
        self.memory.remove(job);
    }

    pub fn describe(&mut self, job: JobId, description: Description) {
        self.members.entry(job).and_modify(|member| member.description = description);
    }

    pub fn set_schedulable(&mut self, job: JobId, schedulable: bool) {
        self.members.entry(job).and_modify(|member| member.schedulable = schedulable);
    }

    pub fn stats(&self) -> &AdaptiveStats {
        &self.stats
    }

    pub fn observe(&mut self, now: Time, sample: &UsageSample) {
        self.cores = sample.cores;
        self.memory.observe(sample);
        let elapsed =
            self.sampled_at.replace(sample.at).map_or(Duration::ZERO, |it| sample.at.since(it));
        // A job that takes no turns runs beside the others, at a speed that nothing measures.
        let runs_freely =
            |(job, it): (&JobId, &AdaptiveJob)| !it.competes() && !self.leading.contains(job);
        let is_beside =
            |it: &AdaptiveJob| it.description.stop() == StopWith::Never || !it.is_interactive();
        let has_free = self.members.iter().any(|it| runs_freely(it) && is_beside(it.1));
        if self.members.len() > 1 && has_free || self.leading.len() > 1 {
            self.stats.unmeasured += elapsed;
        }
        let mut shared_s = Vec::new();
        for (job, member) in &mut self.members {
            let Some(&usage) = sample.jobs.get(job) else { continue };
            let Some(interval) = member.record(sample.at, usage) else { continue };
            if self.group.as_ref().is_some_and(|group| group.jobs.contains(job)) {
                member.shared.add(interval);
                shared_s.push(interval.running_s);
            } else {
                member.add_alone(interval, self.cores);
            }
        }
        if self.members.values().any(AdaptiveJob::was_misjudged) {
            self.members.values_mut().for_each(AdaptiveJob::end_back_off);
        }
        let running_s = shared_s.iter().sum::<f64>() / shared_s.len().max(1) as f64;
        let is_whole =
            |group: &&mut SharingGroup| group.jobs.len() == shared_s.len() && running_s > 0.0;
        let Some(group) = self.group.as_mut().filter(is_whole) else { return };

        let before = group.gained_s;
        let decision = group.evaluate(&self.members, self.cores, running_s);
        self.stats.gained_s += group.gained_s - before;
        for (job, member) in self.members.iter_mut().filter(|(job, _)| group.jobs.contains(job)) {
            match &decision {
                GroupDecision::Continue if group.is_established() => member.forget_failures(),
                GroupDecision::Remeasure => member.alone = UsageWindow::default(),
                GroupDecision::Failed(leaving) if leaving.contains(job) => {
                    member.back_off(now, self.cores, -group.gained_s);
                }
                GroupDecision::Continue | GroupDecision::Failed(_) => {}
            }
        }
        if !matches!(decision, GroupDecision::Continue) {
            self.stats.failed_trials += u32::from(matches!(decision, GroupDecision::Failed(_)));
            self.regroup(now, BTreeSet::new());
        }
    }

    /// Returns the slots to use now, and a job whose turn must start at once. A job in no slot is
    /// never frozen.
    pub fn decide(&mut self, now: Time, slice: Duration) -> (Vec<Slot>, Option<JobId>) {
        let (slots, first, mode) = match self.choose_leaders() {
            Some((leaders, mode)) => self.put_first(now, leaders, mode),
            None => self.take_turns(now, slice),
        };
        if let (last, Some(since)) = std::mem::replace(&mut self.mode, (mode, Some(now)))
            && since < now
        {
            *self.stats.modes.entry(last).or_default() += now.since(since);
        }
        (slots, first)
    }

    /// Whether the next decision waits for a measurement, so that samples should come more often.
    pub fn is_in_a_hurry(&self) -> bool {
        self.mode.0 == AdaptiveMode::Measuring || self.members.values().any(|it| !it.schedulable)
    }

    /// The jobs that the others must wait for, as if all ran in turn.
    fn choose_leaders(&self) -> Option<(BTreeSet<JobId>, AdaptiveMode)> {
        let is_urgent = self.members.values().any(|it| it.is_interactive() && !it.asleep);
        let loose = self.jobs_that(AdaptiveJob::is_loose);
        match self.memory.leader() {
            Some(leader) => Some(([leader].into(), AdaptiveMode::ShortOfMemory)),
            None => (!loose.is_empty() && !is_urgent).then_some((loose, AdaptiveMode::Unfreezable)),
        }
    }

    /// Gives the other jobs only the moments that keep their transports from timing out.
    fn put_first(&mut self, now: Time, leaders: BTreeSet<JobId>, mode: AdaptiveMode) -> Turns {
        self.regroup(now, BTreeSet::new());
        for member in self.members.values_mut() {
            member.place(now);
        }
        let others = &self.jobs_that(|it| it.schedulable) - &leaders;
        let first = leaders.first().copied().filter(|_| leaders != self.leading);
        self.leading.clone_from(&leaders);
        // A job can allocate a gigabyte in a second.
        let moment = if mode == AdaptiveMode::ShortOfMemory { MIN_SLICE } else { WAITING_TURN };
        let length = MAX_FREEZE.saturating_sub(moment * others.len() as u32).max(MIN_SLICE);
        let others = others.into_iter().map(|job| own_slot(job, moment));
        let slots = [Slot { jobs: leaders, length, ..Slot::default() }].into_iter().chain(others);
        (slots.collect(), first, mode)
    }

    fn take_turns(&mut self, now: Time, slice: Duration) -> Turns {
        if !std::mem::take(&mut self.leading).is_empty() {
            self.members.values_mut().for_each(|member| member.place(now));
        }
        let competing = self.jobs_that(AdaptiveJob::competes);
        if competing.iter().any(|job| !self.members[job].takes_turns) {
            // A new job may be the partner that the others lacked, so let them try again soon.
            for member in self.members.values_mut() {
                member.shorten_back_off();
            }
        }
        for (job, member) in &mut self.members {
            member.set_taking_turns(now, competing.len() > 1 && competing.contains(job));
        }
        let is_measuring = competing.iter().any(|job| !self.members[job].is_measured());
        let mut mode = self.choose_group(now, &competing, is_measuring);

        let slice = if is_measuring || mode == AdaptiveMode::Measuring {
            slice.min(MEASURING_SLICE)
        } else {
            slice
        };
        let sharing = self.group.as_ref().map(|group| group.jobs.clone()).unwrap_or_default();
        let own = |&job| Slot { counting: self.members[&job].is_counted, ..own_slot(job, slice) };
        let mut slots: Vec<Slot> = competing.difference(&sharing).map(own).collect();
        if !sharing.is_empty() {
            let length = slice * sharing.len() as u32;
            slots.push(Slot { jobs: sharing, length, parking: true, counting: false });
        }

        let mut urgent = self.jobs_that(|member| member.is_interactive() && !member.asleep);
        if now < self.compensating_until {
            urgent.clear();
        }
        let mut first = None;
        if urgent.is_empty() || slots.is_empty() {
            if let Some(since) = self.urgent_since.take() {
                let used = now.since(since).div_duration_f64(INTERACTIVE_TURN).min(1.0);
                self.compensating_until = now + OTHERS_TURN.mul_f64(used);
            }
            slots.extend(urgent.iter().map(|&job| own_slot(job, slice)));
        } else {
            for slot in &mut slots {
                let length = OTHERS_TURN * slot.jobs.len() as u32 / competing.len() as u32;
                slot.length = length.max(MIN_SLICE);
            }
            let length = (INTERACTIVE_TURN / urgent.len() as u32).max(MIN_SLICE);
            slots.extend(urgent.iter().map(|&job| own_slot(job, length)));
            first = urgent.first().copied().filter(|_| self.urgent_since.is_none());
            self.urgent_since.get_or_insert(now);
        }
        if !urgent.is_empty() && slots.len() > 1 {
            mode = AdaptiveMode::Interactive;
        }
        (slots, first, mode)
    }

    /// Puts all jobs that can share in the group, if that looks worthwhile.
    fn choose_group(
        &mut self,
        now: Time,
        competing: &BTreeSet<JobId>,
        is_measuring: bool,
    ) -> AdaptiveMode {
        let obstacle = |job: &JobId| self.members[job].obstacle(now, self.cores);
        let mut able: BTreeSet<JobId> =
            competing.iter().copied().filter(|job| obstacle(job).is_none()).collect();
        let has_slack = |job: &JobId| self.members[job].slack(self.cores) >= WORTHWHILE_SLACK;
        let sleepers = self.members.values().any(|member| member.asleep);
        let mut mode = match competing.len() {
            0 | 1 if sleepers && self.members.len() > 1 => AdaptiveMode::Sleeping,
            0 | 1 => AdaptiveMode::Uncontended,
            // Wait until every job is measured: a trial with only some of them says little about
            // all.
            _ if self.group.is_none() && is_measuring => AdaptiveMode::Measuring,
            _ if able.len() > 1 && able.iter().any(has_slack) => AdaptiveMode::Sharing,
            _ => competing.iter().filter_map(obstacle).min().unwrap_or(AdaptiveMode::LittleWaiting),
        };
        let will_share = mode == AdaptiveMode::Sharing;
        for (job, member) in &mut self.members {
            if will_share && able.contains(job) && member.begin_counting(now) {
                mode = AdaptiveMode::Measuring;
            }
            let obstacle = member.obstacle(now, self.cores);
            member.is_counted &= obstacle.is_none_or(|it| it == AdaptiveMode::Measuring)
                && matches!(mode, AdaptiveMode::Sharing | AdaptiveMode::Measuring);
        }
        if mode != AdaptiveMode::Sharing {
            able.clear();
        }
        if self.group.as_ref().map_or(!able.is_empty(), |group| group.jobs != able) {
            self.regroup(now, able);
        }
        mode
    }

    fn regroup(&mut self, now: Time, jobs: BTreeSet<JobId>) {
        let old = self.group.take().unwrap_or_default().jobs;
        for job in old.union(&jobs) {
            self.members.entry(*job).and_modify(|member| member.place(now));
        }
        self.stats.trials += u32::from(!jobs.is_empty());
        self.group = (!jobs.is_empty()).then(|| SharingGroup::new(jobs));
    }

    fn jobs_that(&self, are: impl Fn(&AdaptiveJob) -> bool) -> BTreeSet<JobId> {
        self.members.iter().filter(|(_, member)| are(member)).map(|(&job, _)| job).collect()
    }
}
